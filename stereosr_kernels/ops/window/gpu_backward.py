"""The gradients of window attention in Triton.

For queries i and keys j, with g the result's gradient and d = sum(g * result) over a head's channels:

    P = softmax_j(S)                 dS = P (g_i . v_j - d_i)
    dq_i = scale sum_j dS k_j        dk_j = scale sum_i dS q_i        dv_j = sum_i P g_i

Each gradient has one writer. The keys' kernel computes its scores transposed, since some Triton releases miscompile
the transpose of a product's result on Hopper. The table's gradient is dS summed over the windows, and then over the
pairs of tokens that share a row.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import attention_tiles as attention
from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.window import gpu_tiles as windows
from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.runtime.gpu import kernel, launch
from stereosr_kernels.runtime.tensors import new_floats
from stereosr_kernels.runtime.tiling import ceil_div, padded, tiles_per_program

# These programs have few warps, so it takes this many times the usual number to fill a card.
_CROWDING = 4
_ENTRIES = 16


class Saved(NamedTuple):
    x: Tensor
    table: Tensor
    grad: Tensor
    log_sums: Tensor
    alignments: Tensor
    """d, laid out as `log_sums`. The queries' kernel writes it for the others."""


@triton.jit
def _as_queries(saved: Saved, tokens: tl.tuple, head: tl.tensor, PLAN: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The operands q and g."""
    queries = attention.operand(windows.head_rows(saved.x, tokens, head, 0, 3, L), tokens[1], PLAN)
    return queries, attention.operand(windows.head_rows(saved.grad, tokens, head, 0, 1, L), tokens[1], PLAN)


@triton.jit
def _as_keys(saved: Saved, tokens: tl.tuple, head: tl.tensor, PLAN: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The operands k and v."""
    keys = attention.operand(windows.head_rows(saved.x, tokens, head, 1, 3, L), tokens[1], PLAN)
    return keys, attention.operand(windows.head_rows(saved.x, tokens, head, 2, 3, L), tokens[1], PLAN)


@triton.jit
def _statistic(values: tl.tensor, tokens: tl.tuple, head: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.load(values + tokens[0] * L.heads + head, tokens[1], other=0.0)


@triton.jit
def _weights_and_score_gradients(
    scores: tl.tensor, weight_grad: tl.tensor, log_sums: tl.tensor, alignments: tl.tensor
) -> tl.tuple:
    weights = tl.exp2(scores * attention.LOG2_E - log_sums)
    return weights, weights * (weight_grad - alignments)


@kernel
def _query_gradients(
    x_grad: tl.tensor,
    out: tl.tensor,
    saved: Saved,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    roll_y: tl.int32,
    roll_x: tl.int32,
    mask_y: tl.int32,
    mask_x: tl.int32,
    PLAN: tl.constexpr,
    L: tl.constexpr,
) -> None:
    place, head, tile, channels = windows.locate((height, width, roll_y, roll_x, mask_y, mask_x), L.own_tiles, L)
    query = tile * L.own + tl.arange(0, L.own)
    own = windows.tokens_at(place, query, L)
    queries, grads = _as_queries(saved, own, head, PLAN, L)
    log_sums = _statistic(saved.log_sums, own, head, L)[:, None]

    results = windows.head_rows(out, own, head, 0, 1, L)
    alignments = tl.zeros(query.shape, tl.float32)
    for first in range(0, L.head_size, L.block):
        channel = first + tl.arange(0, L.block)
        incoming = tiles.load(grads[0], own[1], channel, L.head_size).to(tl.float32)
        alignments += tl.sum(incoming * tiles.load(results, own[1], channel, L.head_size).to(tl.float32), 1)
    tl.store(saved.alignments + own[0] * L.heads + head, alignments, own[1] & (tl.program_id(0) % L.slabs == 0))

    totals = attention.zero_slab(L.own, channels)
    for start in range(0, L.tokens, L.other):
        key = start + tl.arange(0, L.other)
        other = windows.tokens_at(place, key, L)
        keys, values = _as_keys(saved, other, head, PLAN, L)
        biases = windows.bias(saved.table, head, query[:, None], key[None, :], L)
        scores = windows.scores(attention.inner_products(queries, keys, PLAN), scale, biases, own, other)
        weight_grad = attention.inner_products(grads, values, PLAN)
        score_grad = _weights_and_score_gradients(scores, weight_grad, log_sums, alignments[:, None])[1]
        totals = attention.add_weighted(totals, score_grad, keys[0], other[1], channels, PLAN)
    totals = attention.scale_slab(totals, scale)
    windows.store_head(windows.head_rows(x_grad, own, head, 0, 3, L), own[1], channels, totals, L)


@kernel
def _key_gradients(
    x_grad: tl.tensor,
    saved: Saved,
    scale: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    roll_y: tl.int32,
    roll_x: tl.int32,
    mask_y: tl.int32,
    mask_x: tl.int32,
    PLAN: tl.constexpr,
    L: tl.constexpr,
) -> None:
    place, head, tile, channels = windows.locate((height, width, roll_y, roll_x, mask_y, mask_x), L.own_tiles, L)
    key = tile * L.own + tl.arange(0, L.own)
    own = windows.tokens_at(place, key, L)
    keys, values = _as_keys(saved, own, head, PLAN, L)

    key_totals, value_totals = attention.zero_slab(L.own, channels), attention.zero_slab(L.own, channels)
    for start in range(0, L.tokens, L.other):
        query = start + tl.arange(0, L.other)
        other = windows.tokens_at(place, query, L)
        queries, grads = _as_queries(saved, other, head, PLAN, L)
        biases = windows.bias(saved.table, head, query[None, :], key[:, None], L)
        weights, score_grad = _weights_and_score_gradients(
            windows.scores(attention.inner_products(keys, queries, PLAN), scale, biases, own, other),
            attention.inner_products(values, grads, PLAN),
            _statistic(saved.log_sums, other, head, L)[None, :],
            _statistic(saved.alignments, other, head, L)[None, :],
        )
        value_totals = attention.add_weighted(value_totals, weights, grads[0], other[1], channels, PLAN)
        key_totals = attention.add_weighted(key_totals, score_grad, queries[0], other[1], channels, PLAN)
    key_totals = attention.scale_slab(key_totals, scale)
    windows.store_head(windows.head_rows(x_grad, own, head, 1, 3, L), own[1], channels, key_totals, L)
    windows.store_head(windows.head_rows(x_grad, own, head, 2, 3, L), own[1], channels, value_totals, L)


@kernel
def _bias_gradients(
    partial: tl.tensor,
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
    L: tl.constexpr,
) -> None:
    """Sums one tile of dS over a run of windows, into parts x heads x queries x keys."""
    ACROSS: tl.constexpr = (L.tokens + L.other - 1) // L.other
    matrix, tile = tl.program_id(0) // (L.own_tiles * ACROSS), tl.program_id(0) % (L.own_tiles * ACROSS)
    first, head = matrix // L.heads * part_windows, matrix % L.heads
    query, key = tile // ACROSS * L.own + tl.arange(0, L.own), tile % ACROSS * L.other + tl.arange(0, L.other)
    biases = windows.bias(saved.table, head, query[:, None], key[None, :], L)

    total = tl.zeros(biases.shape, tl.float32)
    for window in tl.range(first, tl.minimum(first + part_windows, window_count), disable_licm=True):
        place = windows.place_of(window, (height, width, roll_y, roll_x, mask_y, mask_x), L)
        own, other = windows.tokens_at(place, query, L), windows.tokens_at(place, key, L)
        queries, grads = _as_queries(saved, own, head, PLAN, L)
        keys, values = _as_keys(saved, other, head, PLAN, L)
        total += _weights_and_score_gradients(
            windows.scores(attention.inner_products(queries, keys, PLAN), scale, biases, own, other),
            attention.inner_products(grads, values, PLAN),
            _statistic(saved.log_sums, own, head, L)[:, None],
            _statistic(saved.alignments, own, head, L)[:, None],
        )[1]
    sums = partial + matrix.to(tl.int64) * (L.tokens * L.tokens)
    tiles.store(sums + query * L.tokens, query < L.tokens, key, L.tokens, total)


@kernel
def _table_gradients(
    table_grad: tl.tensor,
    pairs: tl.tensor,
    ROWS: tl.constexpr,
    L: tl.constexpr,
    ENTRIES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Sums heads x queries x keys into the table. Under a short stride, several offsets share one of its rows."""
    head, row = tl.program_id(0) % L.heads, tl.program_id(0) // L.heads * ENTRIES + tl.arange(0, ENTRIES)
    matrix = pairs + head.to(tl.int64) * (L.tokens * L.tokens)
    total = tl.zeros((ENTRIES, QUERIES), tl.float32)
    # A row's offsets are the lowest one that fits it, and those up to SHARING - 1 lines further down.
    STRIDE: tl.constexpr = max(L.table_stride, 1)
    SHARING: tl.constexpr = (2 * L.columns - 2) // STRIDE + 1 if L.table_stride else 2 * L.rows - 1
    lowest = (tl.maximum(row - (2 * L.columns - 2), 0) + STRIDE - 1) // STRIDE
    for step in range(SHARING):
        down = (lowest + step - (L.rows - 1))[:, None]
        across = (row - (lowest + step) * L.table_stride - (L.columns - 1))[:, None]
        for start in range(0, L.tokens, QUERIES):
            query = (start + tl.arange(0, QUERIES))[None, :]
            y, x = query // L.columns - down, query % L.columns - across
            inside = (query < L.tokens) & (y >= 0) & (y < L.rows) & (x >= 0) & (x < L.columns)
            total += tl.load(matrix + query * L.tokens + y * L.columns + x, inside, other=0.0)
    tl.store(table_grad + row * L.heads + head, tl.sum(total, 1), row < ROWS)


def gradients(
    x_grad: Tensor, grad: Tensor, out: Tensor, log_sums: Tensor, a: WindowAttention, with_table: bool
) -> Tensor | None:
    plan, layout, warps = windows.plan_for(a)
    count, heads, tokens = windows.window_count(a), layout.heads, layout.tokens
    saved = Saved(a.x, a.table[0], grad, log_sums, new_floats(grad, *log_sums.shape))
    shared = saved, a.scale, *windows.sizes_of(a), plan, layout
    programs = count * heads * layout.own_tiles * layout.slabs
    run = functools.partial(launch, warps=warps, stages=2 if plan.resident else 1, registers=windows.registers(plan))
    run(_query_gradients, programs, x_grad, out, *shared)
    run(_key_gradients, programs, x_grad, *shared)
    if not with_table:
        return None

    score_tiles = heads * layout.own_tiles * ceil_div(tokens, layout.other)
    part_windows = tiles_per_program(count, ceil_div(score_tiles, _CROWDING))
    parts = ceil_div(count, part_windows)
    partial = new_floats(grad, parts, heads, tokens, tokens)
    run(_bias_gradients, parts * score_tiles, partial, count, part_windows, *shared, stages=1)
    table_rows = len(saved.table)
    table_grad = new_floats(grad, table_rows, heads)
    tiling = _ENTRIES, min(128, padded(tokens))
    programs = ceil_div(table_rows, _ENTRIES) * heads
    launch(_table_gradients, programs, table_grad, partial.sum(0), table_rows, layout, *tiling)
    return table_grad
