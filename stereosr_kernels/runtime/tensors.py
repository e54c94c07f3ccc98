"""The two kinds of tensor that ops take.

A *map* is N x C x H x W, and dense channels-last by the time a kernel sees it. A *per-view* argument is a list: empty
when absent, one tensor for the whole batch, or two, for its first half (left views) and its second (right views).
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, empty

from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.pool import POOL

_POOLED_BYTES = 512 << 10

PerView = list[Tensor]
Shared = Tensor | tuple[Tensor, Tensor]
"""How callers give a parameter: one tensor, or a (left, right) pair."""


def per_view(*parameters: Shared | None) -> list[PerView]:
    """Parameters as lists of one common length, except for absent ones."""
    views = 2 if any(isinstance(parameter, (tuple, list)) for parameter in parameters) else 1
    return [[] if p is None else list(p) if isinstance(p, (tuple, list)) else [p] * views for p in parameters]


def view_by_view(function: Callable[..., Tensor], x: Tensor, *parameters: PerView) -> Tensor:
    """Calls `function(images, *parameters)` on each view's images, with None for absent parameters."""
    if all(len(parameter) < 2 for parameter in parameters):
        return function(x, *(p[0] if p else None for p in parameters))
    return torch.cat(
        [function(half, *(p[view] if p else None for p in parameters)) for view, half in enumerate(halves(x))]
    )


def halves(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """The left and the right views of a stacked batch."""
    # Slices, because the results of `chunk` and `unbind` may not be changed in place.
    count = stacked.shape[0] // 2
    return stacked[:count], stacked[count:]


def new_map(
    like: Tensor,
    dtype: torch.dtype,
    shape: Sequence[int] | None = None,
    layout: torch.memory_format = torch.channels_last,
) -> Tensor:
    """An uninitialised map on `like`'s device, of its shape unless another is given."""
    size = like.shape if shape is None else shape
    if type(like) is Tensor and like.is_cpu and (nbytes := math.prod(size) * dtype.itemsize) >= _POOLED_BYTES:
        return pooled(nbytes, dtype).resize_(size, memory_format=layout)
    return empty(size, dtype=dtype, device=like.device, memory_format=layout)


def pooled(nbytes: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(POOL.take(nbytes), dtype=dtype)


def new_floats(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised contiguous float32 tensor on `like`'s device."""
    return empty(shape, dtype=torch.float32, device=like.device)


def pixel_count(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def partial_counts(x: Tensor, views: int, size: int, least_pixels: int = 512) -> dict[str, int]:
    """How to split a sum over each view's pixels that has `size` results.

    The split depends on the shapes alone, so the sum has the same bits with any number of threads.
    """
    pixels = pixel_count(x) // views
    return {"views": views, "parts": max(1, min(pixels // least_pixels, 64 // views, (1 << 20) // size))}


def with_channels(x: Tensor, channels: int) -> tuple[int, int, int, int]:
    return x.shape[0], channels, x.shape[2], x.shape[3]


def is_dense(x: Tensor) -> bool:
    """Whether kernels can read the map: channels-last with no gaps, starting on a 16-byte boundary."""
    # On a card it is the address that counts, and storage from another library may start anywhere.
    start = x.data_ptr() if x.is_cuda else x.storage_offset() * x.element_size()
    return x.is_contiguous(memory_format=torch.channels_last) and not start % 16


def dense(x: Tensor) -> Tensor:
    if is_dense(x):
        return x
    return transposed(x) if x.is_contiguous() and can_transpose(x) else new_map(x, x.dtype).copy_(x)


def can_transpose(x: Tensor) -> bool:
    """Whether the CPU kernel can read this map: float32, in exactly one of the two dense layouts."""
    plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not x.is_neg()
    return plain and x.is_contiguous() != x.is_contiguous(memory_format=torch.channels_last)


def transposed(x: Tensor) -> Tensor:
    """The same map in the other dense layout."""
    out = new_map(x, x.dtype, layout=torch.channels_last if x.is_contiguous() else torch.contiguous_format)
    launch_cpu("transpose", x.shape, x=x, out=out, to_channels_last=x.is_contiguous())
    return out


def sum_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    """Of a result after its residual, which keeps its own precision if that is higher."""
    return dtype if residual is None else torch.promote_types(dtype, residual.dtype)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
