from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu
from stereosr_kernels.ops.mlp.arguments import NormMlp
from stereosr_kernels.ops.pointwise.cpu import keywords


def norm_mlp(out: Tensor, a: NormMlp) -> None:
    launch_cpu("norm_mlp", a.x.shape, out=out, hidden=a.weight[0].shape[0], **keywords(a.expansion()) | a._asdict())


def gelu_gradients(x: Tensor, grad_out: Tensor) -> None:
    launch_cpu("gelu_gradients", x.shape, x=x, grad_out=grad_out)
