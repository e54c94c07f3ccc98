"""Finishes the partial sums of a weight's and a bias's gradient on the GPU, in a fixed order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import tiles
from stereosr_kernels.runtime.gpu import kernel, launch
from stereosr_kernels.runtime.tensors import new_floats
from stereosr_kernels.runtime.tiling import ceil_div

_PARTS, _COLUMNS = 64, 32


@triton.jit
def column_sums(
    first: tl.tensor, parts: tl.tensor, column: tl.tensor, END: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """Sums some columns of `parts` rows that lie `SIZE` apart, `PARTS` at a time. Columns from `END` on give zero."""
    sums = tl.zeros((PARTS, column.shape[0]), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)
        sums += tiles.load(first + part.to(tl.int64) * SIZE, part < parts, column, END)
    return tl.sum(sums, 0)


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
    total = column_sums(partial + view * parts * SIZE, parts, column, SIZE, SIZE, PARTS)
    tl.store(weight_grad + view * WEIGHTS + column, total, column < WEIGHTS)
    tl.store(bias_grad + view * BIASES + (column - WEIGHTS), total, (column >= WEIGHTS) & (column < SIZE))


def finish(partial: Tensor, *weight_shape: int) -> tuple[Tensor, Tensor]:
    """Sums views x parts x (weights, then biases) into views x `weight_shape` and views x biases."""
    views, parts, size = partial.shape
    weights = math.prod(weight_shape)
    sums = new_floats(partial, views, *weight_shape), new_floats(partial, views, size - weights)
    launch(_finish, views * ceil_div(size, _COLUMNS), *sums, partial, parts, weights, size - weights, _PARTS, _COLUMNS)
    return sums
