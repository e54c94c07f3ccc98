"""Changes of a map's layout, differentiable, on the native kernel where it applies."""

from typing import Any

import torch
from torch import Tensor

from stereosr_kernels.native.memory import can_transpose, transposed
from stereosr_kernels.runtime.routing import is_eager
from stereosr_kernels.tensors import halves


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return transposed(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def separate_views(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """`halves` with one copy in the backward pass instead of five. Nothing else may use, or have saved, `stacked`."""
    if not stacked.requires_grad or not is_eager():
        return halves(stacked)
    left, right = stacked.unsafe_split_with_sizes([stacked.shape[0] // 2] * 2)
    return left, right


def arrange(x: Tensor, channels_last: bool = True) -> Tensor:
    """`x.contiguous()` in one of the two layouts."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if not is_eager() or x.is_contiguous(memory_format=layout) or not can_transpose(x):
        return x.contiguous(memory_format=layout)
    return _Transpose.apply(x)
