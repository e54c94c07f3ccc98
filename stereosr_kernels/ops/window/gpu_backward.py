"""The gradients of window attention in Triton.

For queries i and keys j, with `do` the result's gradient and delta = sum(do * out) over a head's channels:

    P = softmax_j(S)                 dS = P (do_i . v_j - delta_i)
    dq_i = scale sum_j dS k_j        dk_j = scale sum_i dS q_i        dv_j = sum_i P do_i

Each gradient has one writer. The keys' kernel computes its scores transposed, since some Triton releases miscompile
the transpose of a matmul's result on Hopper. The table's gradient is dS summed over the windows, and then over the
(query, key) positions that share a row.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.window import gpu_tiles as windows
from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.ops.window.gpu_config import backward_config, bias_gradient_config, table_gradient_config
from stereosr_kernels.ops.window.gpu_tiles import K, Q, Sizes, Tokens, V
from stereosr_kernels.triton_utils import matmul, tiles
from stereosr_kernels.triton_utils.launch import kernel, launch
from stereosr_kernels.triton_utils.tiling import cdiv, tiles_per_program

# These programs have few warps, so it takes this many times the usual number to fill a GPU.
_CROWDING = 4


class Saved(NamedTuple):
    qkv: Tensor
    table: Tensor
    grad_out: Tensor
    lse: Tensor
    delta: Tensor
    """Laid out as `lse`. The queries' kernel writes it for the others."""


@triton.jit
def _load_q_do(saved: Saved, tokens: Tokens, head: tl.tensor, PLAN: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    q = windows.load_qkv(saved.qkv, tokens, head, Q, PLAN, SHAPE)
    return q, matmul.load_operand(windows.out_ptrs(saved.grad_out, tokens, head, SHAPE), tokens.mask, PLAN)


@triton.jit
def _load_k_v(saved: Saved, tokens: Tokens, head: tl.tensor, PLAN: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    k = windows.load_qkv(saved.qkv, tokens, head, K, PLAN, SHAPE)
    return k, windows.load_qkv(saved.qkv, tokens, head, V, PLAN, SHAPE)


@triton.jit
def _load_statistic(ptr: tl.tensor, tokens: Tokens, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + tokens.pixel * SHAPE.heads + head, tokens.mask, other=0.0)


@triton.jit
def _softmax_backward(scores: tl.tensor, dp: tl.tensor, lse: tl.tensor, delta: tl.tensor) -> tl.tuple:
    """P and dS."""
    p = tl.exp2(scores * matmul.LOG2_E - lse)
    return p, p * (dp - delta)


@kernel
def window_attention_bwd_dq_kernel(
    qkv_grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    saved: Saved,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    roll_y: tl.int32,
    roll_x: tl.int32,
    mask_y: tl.int32,
    mask_x: tl.int32,
    PLAN: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    sizes = Sizes(height, width, roll_y, roll_x, mask_y, mask_x)
    window, head, tile, channels = windows.this_program(sizes, SHAPE.m_tiles, SHAPE)
    queries = windows.tokens_at(window, tile * SHAPE.block_m + tl.arange(0, SHAPE.block_m), SHAPE)
    q, do = _load_q_do(saved, queries, head, PLAN, SHAPE)  # [block_m, head_dim]
    lse = _load_statistic(saved.lse, queries, head, SHAPE)[:, None]

    out_ptrs = windows.out_ptrs(out_ptr, queries, head, SHAPE)
    delta = tl.zeros(queries.index.shape, tl.float32)
    for first in range(0, SHAPE.head_dim, SHAPE.block_d):
        channel = first + tl.arange(0, SHAPE.block_d)
        do_block = tiles.load(do.ptrs, queries.mask, channel, SHAPE.head_dim).to(tl.float32)
        delta += tl.sum(do_block * tiles.load(out_ptrs, queries.mask, channel, SHAPE.head_dim).to(tl.float32), 1)

    # In half precision `out` was rounded, and this delta is only close. What each row of dS then sums to corrects it.
    CORRECTING: tl.constexpr = PLAN.dtype != tl.float32
    dq = matmul.zero_acc(SHAPE.block_m, channels)  # [block_m, block_d + tail_d]
    mean_k = dq
    correction = tl.zeros(delta.shape, tl.float32)
    for start in range(0, SHAPE.tokens, SHAPE.block_n):
        keys = windows.tokens_at(window, start + tl.arange(0, SHAPE.block_n), SHAPE)
        k, v = _load_k_v(saved, keys, head, PLAN, SHAPE)  # [block_n, head_dim]
        bias = windows.load_bias(saved.table, head, queries.index[:, None], keys.index[None, :], SHAPE)
        scores = windows.masked_scores(matmul.dot_over_channels(q, k, PLAN), scale, bias, queries, keys)
        dp = matmul.dot_over_channels(do, v, PLAN)  # [block_m, block_n]
        p, ds = _softmax_backward(scores, dp, lse, delta[:, None])
        dq = matmul.dot_into_acc(dq, ds, k.ptrs, keys.mask, channels, PLAN)
        if CORRECTING:
            mean_k = matmul.dot_into_acc(mean_k, p, k.ptrs, keys.mask, channels, PLAN)
            correction += tl.sum(ds, 1)
    if CORRECTING:
        delta += correction
        corrected: tl.tuple = ()
        for chunk in tl.static_range(len(dq)):
            corrected = corrected + (dq[chunk] - correction[:, None] * mean_k[chunk],)
        dq = corrected
    delta_ptrs = saved.delta + queries.pixel * SHAPE.heads + head
    tl.store(delta_ptrs, delta, queries.mask & (tl.program_id(0) % SHAPE.d_splits == 0))
    dq = matmul.scale_acc(dq, scale)
    dq_ptrs = windows.qkv_ptrs(qkv_grad_ptr, queries, head, Q, SHAPE)
    matmul.store_acc(dq_ptrs, queries.mask, channels, SHAPE.head_dim, dq)


@kernel
def window_attention_bwd_dkdv_kernel(
    qkv_grad_ptr: tl.tensor,
    saved: Saved,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    roll_y: tl.int32,
    roll_x: tl.int32,
    mask_y: tl.int32,
    mask_x: tl.int32,
    PLAN: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    sizes = Sizes(height, width, roll_y, roll_x, mask_y, mask_x)
    window, head, tile, channels = windows.this_program(sizes, SHAPE.m_tiles, SHAPE)
    keys = windows.tokens_at(window, tile * SHAPE.block_m + tl.arange(0, SHAPE.block_m), SHAPE)
    k, v = _load_k_v(saved, keys, head, PLAN, SHAPE)  # [block_m, head_dim]

    # Each [block_m, block_d + tail_d].
    dk, dv = matmul.zero_acc(SHAPE.block_m, channels), matmul.zero_acc(SHAPE.block_m, channels)
    for start in range(0, SHAPE.tokens, SHAPE.block_n):
        queries = windows.tokens_at(window, start + tl.arange(0, SHAPE.block_n), SHAPE)
        q, do = _load_q_do(saved, queries, head, PLAN, SHAPE)  # [block_n, head_dim]
        bias = windows.load_bias(saved.table, head, queries.index[None, :], keys.index[:, None], SHAPE)
        p, ds = _softmax_backward(  # keys x queries: [block_m, block_n]
            windows.masked_scores(matmul.dot_over_channels(k, q, PLAN), scale, bias, keys, queries),
            matmul.dot_over_channels(v, do, PLAN),
            _load_statistic(saved.lse, queries, head, SHAPE)[None, :],
            _load_statistic(saved.delta, queries, head, SHAPE)[None, :],
        )
        dv = matmul.dot_into_acc(dv, p, do.ptrs, queries.mask, channels, PLAN)
        dk = matmul.dot_into_acc(dk, ds, q.ptrs, queries.mask, channels, PLAN)
    dk = matmul.scale_acc(dk, scale)
    matmul.store_acc(windows.qkv_ptrs(qkv_grad_ptr, keys, head, K, SHAPE), keys.mask, channels, SHAPE.head_dim, dk)
    matmul.store_acc(windows.qkv_ptrs(qkv_grad_ptr, keys, head, V, SHAPE), keys.mask, channels, SHAPE.head_dim, dv)


@kernel
def window_attention_bwd_bias_kernel(
    partial_ptr: tl.tensor,
    window_count: tl.int32,
    part_windows: tl.int32,
    saved: Saved,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    roll_y: tl.int32,
    roll_x: tl.int32,
    mask_y: tl.int32,
    mask_x: tl.int32,
    PLAN: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Sums one tile of dS over a run of windows, into parts x heads x queries x keys."""
    N_TILES: tl.constexpr = (SHAPE.tokens + SHAPE.block_n - 1) // SHAPE.block_n
    matrix, tile = tl.program_id(0) // (SHAPE.m_tiles * N_TILES), tl.program_id(0) % (SHAPE.m_tiles * N_TILES)
    first, head = matrix // SHAPE.heads * part_windows, matrix % SHAPE.heads
    query = tile // N_TILES * SHAPE.block_m + tl.arange(0, SHAPE.block_m)
    key = tile % N_TILES * SHAPE.block_n + tl.arange(0, SHAPE.block_n)
    bias = windows.load_bias(saved.table, head, query[:, None], key[None, :], SHAPE)

    acc = tl.zeros(bias.shape, tl.float32)  # [block_m, block_n]
    for index in tl.range(first, tl.minimum(first + part_windows, window_count), disable_licm=True):
        window = windows.window_at(index, Sizes(height, width, roll_y, roll_x, mask_y, mask_x), SHAPE)
        queries, keys = windows.tokens_at(window, query, SHAPE), windows.tokens_at(window, key, SHAPE)
        q, do = _load_q_do(saved, queries, head, PLAN, SHAPE)
        k, v = _load_k_v(saved, keys, head, PLAN, SHAPE)
        _p, ds = _softmax_backward(
            windows.masked_scores(matmul.dot_over_channels(q, k, PLAN), scale, bias, queries, keys),
            matmul.dot_over_channels(do, v, PLAN),
            _load_statistic(saved.lse, queries, head, SHAPE)[:, None],
            _load_statistic(saved.delta, queries, head, SHAPE)[:, None],
        )
        acc += ds
    matrix_ptr = partial_ptr + matrix.to(tl.int64) * (SHAPE.tokens * SHAPE.tokens)
    tiles.store(matrix_ptr + query * SHAPE.tokens, query < SHAPE.tokens, key, SHAPE.tokens, acc)


@kernel
def window_attention_bwd_table_kernel(
    table_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,
    TABLE_ROWS: tl.constexpr,
    SHAPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sums heads x queries x keys into the table. Under a short stride, several offsets share one of its rows."""
    head, row = tl.program_id(0) % SHAPE.heads, tl.program_id(0) // SHAPE.heads * BLOCK_M + tl.arange(0, BLOCK_M)
    matrix_ptr = bias_grad_ptr + head.to(tl.int64) * (SHAPE.tokens * SHAPE.tokens)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # table rows x queries
    # A row's offsets are the lowest one that fits it, and those up to SHARING - 1 lines further down.
    STRIDE: tl.constexpr = max(SHAPE.table_stride, 1)
    SHARING: tl.constexpr = (2 * SHAPE.columns - 2) // STRIDE + 1 if SHAPE.table_stride else 2 * SHAPE.rows - 1
    lowest = (tl.maximum(row - (2 * SHAPE.columns - 2), 0) + STRIDE - 1) // STRIDE
    for step in range(SHARING):
        down = (lowest + step - (SHAPE.rows - 1))[:, None]
        across = (row - (lowest + step) * SHAPE.table_stride - (SHAPE.columns - 1))[:, None]
        for start in range(0, SHAPE.tokens, BLOCK_N):
            query = (start + tl.arange(0, BLOCK_N))[None, :]
            y, x = query // SHAPE.columns - down, query % SHAPE.columns - across
            key_mask = (query < SHAPE.tokens) & (y >= 0) & (y < SHAPE.rows) & (x >= 0) & (x < SHAPE.columns)
            acc += tl.load(matrix_ptr + query * SHAPE.tokens + y * SHAPE.columns + x, key_mask, other=0.0)
    tl.store(table_grad_ptr + row * SHAPE.heads + head, tl.sum(acc, 1), row < TABLE_ROWS)


def gradients(
    qkv_grad: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor, a: WindowAttention, with_table: bool
) -> Tensor | None:
    config = backward_config(a)
    shape = config.constexprs["SHAPE"]
    saved = Saved(a.x, a.table[0], grad_out, lse, new_floats(grad_out, *lse.shape))
    shared = {"qkv_grad_ptr": qkv_grad, "saved": saved, "scale": a.scale, **windows.sizes_of(a)}
    programs = windows.window_count(a) * shape.heads * shape.m_tiles * shape.d_splits
    launch(window_attention_bwd_dq_kernel, programs, config, out_ptr=out, **shared)
    launch(window_attention_bwd_dkdv_kernel, programs, config, **shared)
    return _table_gradient(saved, a) if with_table else None


def _table_gradient(saved: Saved, a: WindowAttention) -> Tensor:
    config, count = bias_gradient_config(a), windows.window_count(a)
    shape = config.constexprs["SHAPE"]
    score_tiles = shape.heads * shape.m_tiles * cdiv(shape.tokens, shape.block_n)
    part_windows = tiles_per_program(count, cdiv(score_tiles, _CROWDING))
    parts = cdiv(count, part_windows)
    partial = new_floats(a.x, parts, shape.heads, shape.tokens, shape.tokens)
    launch(
        window_attention_bwd_bias_kernel,
        parts * score_tiles,
        config,
        partial_ptr=partial,
        window_count=count,
        part_windows=part_windows,
        saved=saved,
        scale=a.scale,
        **windows.sizes_of(a),
    )
    config, table_grad = table_gradient_config(shape), new_floats(a.x, *saved.table.shape)
    launch(
        window_attention_bwd_table_kernel,
        cdiv(len(table_grad), config.constexprs["BLOCK_M"]) * shape.heads,
        config,
        table_grad_ptr=table_grad,
        bias_grad_ptr=partial.sum(0),
        TABLE_ROWS=len(table_grad),
    )
    return table_grad
