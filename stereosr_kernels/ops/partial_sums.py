"""Finishes the partial sums of a weight's and a bias's gradient on the GPU, in a fixed order."""

import math

import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import tiles
from stereosr_kernels.runtime.gpu import ceil_div, kernel, launch
from stereosr_kernels.runtime.tensors import new_floats

_PARTS, _COLUMNS = 64, 32


@kernel
def _finish(
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    partial: tl.tensor,
    parts: tl.int32,
    WEIGHTS: tl.constexpr,
    BIASES: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = WEIGHTS + BIASES
    SLABS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    view = (tl.program_id(0) // SLABS).to(tl.int64)
    column = tl.program_id(0) % SLABS * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((PARTS, COLUMNS), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        sums += tiles.load(partial + (view * parts + part) * SIZE, part < parts, column, SIZE)
    total = tl.sum(sums, 0)
    tl.store(weight_grad + view * WEIGHTS + column, total, column < WEIGHTS)
    tl.store(bias_grad + view * BIASES + (column - WEIGHTS), total, (column >= WEIGHTS) & (column < SIZE))


def finish(partial: Tensor, *weight_shape: int) -> tuple[Tensor, Tensor]:
    """Sums views x parts x (weights, then biases) into views x `weight_shape` and views x biases."""
    views, parts, size = partial.shape
    weights = math.prod(weight_shape)
    sums = new_floats(partial, views, *weight_shape), new_floats(partial, views, size - weights)
    launch(_finish, views * ceil_div(size, _COLUMNS), *sums, partial, parts, weights, size - weights, _PARTS, _COLUMNS)
    return sums
