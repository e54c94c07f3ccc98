from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu, partial_counts
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.norm.arguments import LayerNorm


def layer_norm2d(out: Tensor, a: LayerNorm) -> None:
    launch_cpu("layer_norm2d", a.x.shape, out=out, **a._asdict())


def gradients(x_grad: Tensor, grad_out: Tensor, a: LayerNorm) -> tuple[Tensor, ...]:
    counts = partial_counts(a.x, len(a.norm_weight), 2 * a.x.shape[1])
    sums = new_floats(a.x, *counts.values(), 2, a.x.shape[1])
    launch_cpu(
        "layer_norm2d_gradients", a.x.shape, x_grad=x_grad, grad_out=grad_out, sums=sums, **counts, **a._asdict()
    )
    return sums[:, :, 0].sum(1), sums[:, :, 1].sum(1)
