import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.pooling.arguments import WHOLE_IMAGE, BoxMean, at_most
from stereosr_kernels.runtime.routing import is_traced
from stereosr_kernels.tensors import accumulation_dtype


def _window_sums(x: Tensor, side: int) -> Tensor:
    """Along the last axis. A window that is longer than the axis gives its one total.

    Each is the end of one block of `side` values plus the start of the next. Differences of running sums would carry a
    NaN, an infinity or a huge value's rounding error into windows that do not hold it.
    """
    size = x.shape[-1]
    blocks = F.pad(x, (0, 2 * side - size % side)).unflatten(-1, (-1, side))
    ends = blocks.flip(-1).cumsum(-1).flip(-1).flatten(-2)
    starts = F.pad(blocks[..., :-1], (1, 0)).cumsum(-1).flatten(-2)
    first = torch.arange(size - at_most(size, side) + 1, device=x.device)
    return ends.index_select(-1, first) + starts.index_select(-1, first + side)


def box_mean(a: BoxMean) -> Tensor:
    means = a.x.to(accumulation_dtype(a.x.dtype))
    for axis, side, clipped in zip((2, 3), (a.box_height, a.box_width), a.box(), strict=True):
        if side == WHOLE_IMAGE or (not is_traced() and side >= means.shape[axis]):
            means = means.mean(axis, keepdim=True)
        else:
            means = _window_sums(means.transpose(axis, 3), side).transpose(axis, 3) / clipped
    return means.to(a.x.dtype)


def spread(means: Tensor, height: int, width: int) -> Tensor:
    """Gives each pixel of a height x width image the mean of the box around it, moved inside the image."""
    for axis, size in ((2, height), (3, width)):
        count = means.shape[axis]
        if isinstance(count, int) and count == 1:
            continue
        boxes = (torch.arange(size, device=means.device) - (size - count) // 2).clamp(min=0).clamp(max=count - 1)
        means = means.index_select(axis, boxes)
    return means
