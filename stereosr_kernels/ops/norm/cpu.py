from torch import Tensor

from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import new_floats, partial_counts


def normalise(out: Tensor, a: LayerNorm) -> None:
    launch_cpu("layer_norm", a.x.shape, out=out, **a._asdict())


def gradients(x_grad: Tensor, grad: Tensor, a: LayerNorm) -> tuple[Tensor, ...]:
    counts = partial_counts(a.x, len(a.norm_weight), 2 * a.x.shape[1])
    sums = new_floats(a.x, *counts.values(), 2, a.x.shape[1])
    launch_cpu("layer_norm_gradients", a.x.shape, x_grad=x_grad, grad=grad, sums=sums, **counts, **a._asdict())
    return sums[:, :, 0].sum(1), sums[:, :, 1].sum(1)
