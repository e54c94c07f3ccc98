from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu, partial_counts
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.depthwise.arguments import Depthwise


def depthwise_conv2d(out: Tensor, a: Depthwise, flipped: bool) -> None:
    rows, columns = a.weight[0].shape[2:]
    launch_cpu("depthwise_conv2d", a.x.shape, out=out, rows=rows, columns=columns, flipped=flipped, **a._asdict())


def weight_gradients(grad_out: Tensor, a: Depthwise) -> tuple[Tensor, Tensor]:
    channels, _, rows, columns = a.weight[0].shape
    counts = partial_counts(a.x, len(a.weight), a.weight[0].numel())
    sums = new_floats(grad_out, *counts.values(), rows * columns + 1, channels)
    stencil = {"rows": rows, "columns": columns, "dilation": a.dilation}
    launch_cpu("depthwise_conv2d_weight_gradients", a.x.shape, x=a.x, grad_out=grad_out, sums=sums, **stencil, **counts)
    return sums[:, :, :-1].sum(1).mT.unflatten(2, (rows, columns)), sums[:, :, -1].sum(1)
