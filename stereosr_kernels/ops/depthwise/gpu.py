import math

from torch import Tensor

from stereosr_kernels.native.cuda import launch_cuda
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.depthwise.arguments import Depthwise
from stereosr_kernels.tensors import pixel_count
from stereosr_kernels.triton_utils import partial_sums

# The weight gradient's split depends on sizes alone, so every GPU adds in the same order.
_PIXELS_PER_PART = 256  # one tile
_CHANNELS_IN_FLIGHT = 16 * 132 * 6  # 16 a block; whole waves on an H100, whose 132 processors hold two or three blocks
_MOST_PARTIAL_SUMS = 1 << 22


def _stencil(a: Depthwise) -> dict[str, int]:
    names = ("batch", "channels", "height", "width", "kernel_height", "kernel_width", "dilation")
    return dict(zip(names, (*a.x.shape, *a.weight[0].shape[2:], a.dilation), strict=True))


def depthwise_conv2d(out: Tensor, a: Depthwise, flipped: bool) -> None:
    launch_cuda("depthwise_conv2d", out=out, x=a.x, weight=a.weight, bias=a.bias, flipped=flipped, **_stencil(a))


def weight_gradients(grad_out: Tensor, a: Depthwise) -> tuple[Tensor, Tensor]:
    views, channels = len(a.weight), a.x.shape[1]
    filters = (channels, *a.weight[0].shape[2:])
    pixels = pixel_count(a.x) // views
    most_parts = min(_CHANNELS_IN_FLIGHT // channels, _MOST_PARTIAL_SUMS // math.prod(filters)) // views
    parts = max(1, min(pixels // _PIXELS_PER_PART, most_parts))
    partial = new_floats(grad_out, views, parts, math.prod(filters) + channels)
    launch_cuda(
        "depthwise_conv2d_weight_gradients",
        partial=partial,
        grad_out=grad_out,
        x=a.x,
        views=views,
        parts=parts,
        **_stencil(a),
    )
    return partial_sums.reduce(partial, *filters)
