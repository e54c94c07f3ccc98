"""Launch settings of window attention."""

from dataclasses import astuple, dataclass, replace

import triton.language as tl

from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.precision import matmuls_allow_tf32
from stereosr_kernels.triton_utils.launch import Config
from stereosr_kernels.triton_utils.tiling import accumulator_chunks, cdiv, matmul_plan, padded


@dataclass(frozen=True, repr=False)
class WindowShape:
    """What a kernel is compiled for. Scores come in `block_m` x `block_n` tiles.

    `d_splits` programs share a head's channels, with `block_d + tail_d` each.
    """

    rows: int
    columns: int
    tokens: int
    table_stride: int
    heads: int
    head_dim: int
    block_m: int
    block_n: int
    m_tiles: int
    block_d: int
    tail_d: int
    d_splits: int
    resident_kv: bool = False
    """A program holds all keys of a window. Only then do the shorter forms of addressing fit the registers."""

    def __repr__(self) -> str:
        # Triton builds symbol names and cache keys from this.
        return "_".join(map(str, astuple(self)))


def backward_config(a: WindowAttention) -> Config:
    """For the gradients of q, and of k and v."""
    tokens, head_dim = a.window_height * a.window_width, a.x.shape[1] // (3 * a.heads())
    plan = matmul_plan(head_dim, a.dtype, matmuls_allow_tf32(), resident_bytes=128, streamed_bytes=64)
    block_d, tail_d = accumulator_chunks(head_dim, 64)
    # Tiles of 64 reach Hopper's faster matmuls, but 90 tokens waste less as 3 x 32.
    block_m = 64 if plan.tensor_cores and cdiv(tokens, 32) % 2 == 0 else min(32, padded(tokens))
    block_n = min(block_m, 32 if plan.resident and (block_d + tail_d) * a.dtype.itemsize <= 64 else 16)
    window = a.window_height, a.window_width, tokens, a.table_stride, a.heads(), head_dim
    blocks = block_m, block_n, cdiv(tokens, block_m), block_d, tail_d, cdiv(head_dim, block_d + tail_d)
    return Config(
        {"PLAN": plan, "SHAPE": WindowShape(*window, *blocks)},
        # With 16 rows to a warp, a softmax needs no exchange between warps.
        num_warps=block_m // 16 if plan.tensor_cores else 4,
        num_stages=2 if plan.resident else 1,
        # Only resident half-precision matmuls do without a budget, and run more programs at once.
        maxnreg=None if plan.resident and plan.dtype != tl.float32 else 255,
    )


def forward_config(a: WindowAttention) -> Config:
    """Where they fit on chip, one program holds a whole window's keys and values, and so reads them only once."""
    config = backward_config(a)
    shape = config.constexprs["SHAPE"]
    if shape.block_n != 32 or shape.tokens > 96:
        return config
    return config._replace(constexprs=config.constexprs | {"SHAPE": replace(shape, resident_kv=True)}, num_stages=1)


def bias_gradient_config(a: WindowAttention) -> Config:
    return backward_config(a)._replace(num_stages=1)


def table_gradient_config(shape: WindowShape) -> Config:
    return Config({"SHAPE": shape, "BLOCK_M": 16, "BLOCK_N": min(128, padded(shape.tokens))})
