import math

from torch import Tensor

from stereosr_kernels.ops import partial_sums
from stereosr_kernels.ops.depthwise.arguments import Depthwise
from stereosr_kernels.runtime.cuda import launch_cuda
from stereosr_kernels.runtime.tensors import new_floats, pixel_count

# The weight gradient's split depends on sizes alone, so every card adds in the same order.
_PIXELS_PER_PART = 256  # one tile
_CHANNELS_IN_FLIGHT = 16 * 132 * 6  # 16 a block; whole waves on an H100, whose 132 processors hold two or three blocks
_MOST_PARTIAL_SUMS = 1 << 22


def _stencil(a: Depthwise) -> dict[str, int]:
    names = ("batch", "channels", "height", "width", "kernel_height", "kernel_width", "dilation")
    return dict(zip(names, (*a.x.shape, *a.weight[0].shape[2:], a.dilation), strict=True))


def convolve(out: Tensor, a: Depthwise, flipped: bool) -> None:
    launch_cuda("convolve", out=out, x=a.x, weight=a.weight, bias=a.bias, flipped=flipped, **_stencil(a))


def weight_gradients(grad: Tensor, a: Depthwise) -> tuple[Tensor, Tensor]:
    views, channels = len(a.weight), a.x.shape[1]
    filters = (channels, *a.weight[0].shape[2:])
    pixels = pixel_count(a.x) // views
    most_parts = min(_CHANNELS_IN_FLIGHT // channels, _MOST_PARTIAL_SUMS // math.prod(filters)) // views
    parts = max(1, min(pixels // _PIXELS_PER_PART, most_parts))
    partial = new_floats(grad, views, parts, math.prod(filters) + channels)
    launch_cuda("weight_gradients", partial=partial, grad=grad, x=a.x, views=views, parts=parts, **_stencil(a))
    return partial_sums.finish(partial, *filters)
