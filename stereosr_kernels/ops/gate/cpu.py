from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu
from stereosr_kernels.ops.gate.arguments import GATES, NormGate
from stereosr_kernels.ops.pointwise.cpu import keywords


def norm_gate(out: Tensor, a: NormGate, grad_out: Tensor | None = None, projected: Tensor | None = None) -> None:
    launch_cpu(
        "norm_gate",
        a.x.shape,
        out=out,
        projected=projected,
        grad_out=grad_out,
        hidden=a.weight[0].shape[0],
        depthwise_weight=a.depthwise_weight,
        depthwise_bias=a.depthwise_bias,
        gate=GATES.index(a.gate),
        **keywords(a.projection()),
    )
