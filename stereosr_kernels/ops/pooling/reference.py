import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.pooling.arguments import WHOLE_IMAGE, BoxMean
from stereosr_kernels.tensors import accumulation_dtype


def box_mean(a: BoxMean) -> Tensor:
    means = a.x.to(accumulation_dtype(a.x.dtype))
    if a.box_height == a.box_width == WHOLE_IMAGE:
        return means.mean((2, 3), keepdim=True).to(a.x.dtype)
    for axis, side in zip((2, 3), a.box(), strict=True):
        sums = F.pad(means.cumsum(axis), (0, 0, 1, 0) if axis == 2 else (1, 0))
        starts = torch.arange(means.shape[axis] - side + 1, device=means.device)
        means = (sums.index_select(axis, starts + side) - sums.index_select(axis, starts)) / side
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
