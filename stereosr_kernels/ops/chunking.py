"""Keeps the attention references, which store their scores, within a fixed amount of memory in inference."""

from collections.abc import Callable

import torch
from torch import Tensor

from stereosr_kernels.runtime.routing import is_traced

MOST_SCORES = 1 << 23


def in_chunks(function: Callable[..., Tensor], scores: int, axis: int, *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, which treats each index of `axis` alone and makes `scores` scores for it.

    Autograd would keep every chunk's scores anyway, and a trace has to hold for every size.
    """
    if is_traced() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return function(*tensors)
    step = max(1, MOST_SCORES // max(scores, 1))
    if step >= tensors[0].shape[axis]:
        return function(*tensors)
    return torch.cat([function(*chunk) for chunk in zip(*(x.split(step, axis) for x in tensors), strict=True)], axis)
