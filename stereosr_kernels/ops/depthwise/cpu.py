from torch import Tensor

from stereosr_kernels.ops.depthwise.arguments import Depthwise
from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import new_floats, partial_counts


def convolve(out: Tensor, a: Depthwise, flipped: bool) -> None:
    rows, columns = a.weight[0].shape[2:]
    launch_cpu("depthwise", a.x.shape, out=out, rows=rows, columns=columns, flipped=flipped, **a._asdict())


def weight_gradients(grad: Tensor, a: Depthwise) -> tuple[Tensor, Tensor]:
    channels, _, rows, columns = a.weight[0].shape
    counts = partial_counts(a.x, len(a.weight), a.weight[0].numel())
    sums = new_floats(grad, *counts.values(), rows * columns + 1, channels)
    stencil = {"rows": rows, "columns": columns, "dilation": a.dilation}
    launch_cpu("depthwise_weight_gradients", a.x.shape, x=a.x, grad=grad, sums=sums, **stencil, **counts)
    return sums[:, :, :-1].sum(1).mT.unflatten(2, (rows, columns)), sums[:, :, -1].sum(1)
