"""Reduces the partial sums of a weight's and a bias's gradient, in a fixed order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.triton_utils import tiles
from stereosr_kernels.triton_utils.launch import Config, kernel, launch
from stereosr_kernels.triton_utils.tiling import cdiv

_CONFIG = Config({"BLOCK_M": 64, "BLOCK_N": 32})


@triton.jit
def column_sums(
    ptr: tl.tensor, parts: tl.tensor, column: tl.tensor, END: tl.constexpr, STRIDE: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Sums some columns of `parts` rows, `BLOCK_M` at a time. Columns from `END` on give zero."""
    acc = tl.zeros((BLOCK_M, column.shape[0]), tl.float32)
    for start in range(0, parts, BLOCK_M):
        part = start + tl.arange(0, BLOCK_M)
        acc += tiles.load(ptr + part.to(tl.int64) * STRIDE, part < parts, column, END)
    return tl.sum(acc, 0)


@kernel
def partial_sums_reduce_kernel(
    weight_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    parts: tl.int32,
    WEIGHTS: tl.constexpr,
    BIASES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = WEIGHTS + BIASES
    BLOCKS: tl.constexpr = (SIZE + BLOCK_N - 1) // BLOCK_N
    view = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = column_sums(partial_ptr + view * parts * SIZE, parts, column, SIZE, SIZE, BLOCK_M)  # [BLOCK_N]
    tl.store(weight_grad_ptr + view * WEIGHTS + column, sums, column < WEIGHTS)
    tl.store(bias_grad_ptr + view * BIASES + (column - WEIGHTS), sums, (column >= WEIGHTS) & (column < SIZE))


def reduce(partial: Tensor, *weight_shape: int) -> tuple[Tensor, Tensor]:
    """Sums views x parts x (weights, then biases) into views x `weight_shape` and views x biases."""
    views, parts, size = partial.shape
    weights = math.prod(weight_shape)
    weight_grad, bias_grad = new_floats(partial, views, *weight_shape), new_floats(partial, views, size - weights)
    launch(
        partial_sums_reduce_kernel,
        views * cdiv(size, _CONFIG.constexprs["BLOCK_N"]),
        _CONFIG,
        weight_grad_ptr=weight_grad,
        bias_grad_ptr=bias_grad,
        partial_ptr=partial,
        parts=parts,
        WEIGHTS=weights,
        BIASES=size - weights,
    )
    return weight_grad, bias_grad
