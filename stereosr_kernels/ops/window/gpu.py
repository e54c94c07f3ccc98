"""Window attention in Triton, with an online softmax. A program owns some queries of one head in one window."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import attention_tiles as attention
from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.window import gpu_tiles as windows
from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.ops.window.gpu_backward import gradients
from stereosr_kernels.runtime.gpu import kernel, launch

__all__ = ["attend", "gradients"]

# A finite first peak, since a table may hold minus infinity for a whole tile of keys.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _read_keys(x: tl.tensor, task: tl.tuple, start: tl.tensor, PLAN: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """One tile of keys: their numbers, their tokens, the operand k, and the slab's pieces of v."""
    place, head, _, channels = task
    key = start + tl.arange(0, L.other)
    other = windows.tokens_at(place, key, L)
    value_rows = windows.head_rows(x, other, head, 2, 3, L)
    values: tl.tuple = ()
    for piece in tl.static_range(len(channels)):
        values = values + (tiles.load(value_rows, other[1], channels[piece], L.head_size),)
    return key, other, attention.operand(windows.head_rows(x, other, head, 1, 3, L), other[1], PLAN), values


@triton.jit
def _absorb(state: tl.tuple, asking: tl.tuple, asked: tl.tuple, PLAN: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """A softmax's (peak, denominator, weighted values) after some more tiles of keys, which share one rescaling."""
    peak, denominator, totals = state
    query, own, queries, table, head, scale = asking
    scores: tl.tuple = ()
    for step in tl.static_range(len(asked)):
        key, other, keys, _ = asked[step]
        biases = windows.bias(table, head, query[:, None], key[None, :], L)
        scores = scores + (windows.scores(attention.inner_products(queries, keys, PLAN), scale, biases, own, other),)
    highest = scores[0]
    for step in tl.static_range(1, len(asked)):
        highest = tl.maximum(highest, scores[step])
    new_peak = tl.maximum(peak, tl.max(highest, 1))
    decay = tl.exp2((peak - new_peak) * attention.LOG2_E)
    totals = attention.scale_slab(totals, decay[:, None])
    weights: tl.tuple = ()
    for step in tl.static_range(len(asked)):
        # Subtracted before scaling: a fused multiply-add would leave the rounding error of a bias like -1e10.
        weights = weights + (tl.exp2((scores[step] - new_peak[:, None]) * attention.LOG2_E),)
        sums: tl.tuple = ()
        for piece in tl.static_range(len(totals)):
            sums = sums + (tiles.dot(weights[step], asked[step][3][piece], totals[piece], PLAN),)
        totals = sums
    added = weights[0]
    for step in tl.static_range(1, len(asked)):
        added += weights[step]
    return new_peak, denominator * decay + tl.sum(added, 1), totals


@kernel
def _attend_windows(
    out: tl.tensor,
    log_sums: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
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
    TILES: tl.constexpr = L.own_tiles if L.whole else 1
    task = windows.locate((height, width, roll_y, roll_x, mask_y, mask_x), L.own_tiles // TILES, L)
    place, head, group, channels = task
    held: tl.tuple = ()
    if L.whole:
        for index in tl.static_range((L.tokens + L.other - 1) // L.other):
            held = held + (_read_keys(x, task, index * L.other, PLAN, L),)

    for tile in tl.range(0, TILES, disable_licm=True):
        query = (group * TILES + tile) * L.own + tl.arange(0, L.own)
        own = windows.tokens_at(place, query, L)
        queries = attention.operand(windows.head_rows(x, own, head, 0, 3, L), own[1], PLAN)
        asking = query, own, queries, table, head, scale
        zeros = tl.zeros(query.shape, tl.float32)
        state = zeros + _LOWEST, zeros, attention.zero_slab(L.own, channels)
        if L.whole:
            state = _absorb(state, asking, held, PLAN, L)
        else:
            for start in range(0, L.tokens, L.other):
                state = _absorb(state, asking, (_read_keys(x, task, start, PLAN, L),), PLAN, L)

        peak, denominator, totals = state
        result = attention.scale_slab(totals, 1.0 / denominator[:, None])
        windows.store_head(windows.head_rows(out, own, head, 0, 1, L), own[1], channels, result, L)
        first_slab = tl.program_id(0) % L.slabs == 0
        tl.store(
            log_sums + own[0] * L.heads + head, peak * attention.LOG2_E + tl.log2(denominator), own[1] & first_slab
        )


def attend(out: Tensor, log_sums: Tensor, a: WindowAttention) -> None:
    plan, layout, warps = windows.plan_for(a)
    # Where they fit on chip, one program holds a whole window's keys and values, and so reads them only once.
    whole = layout.other == 32 and layout.tokens <= 96
    launch(
        _attend_windows,
        windows.window_count(a) * layout.heads * (1 if whole else layout.own_tiles) * layout.slabs,
        out,
        *(log_sums, a.x, a.table[0], a.scale, *windows.sizes_of(a)),
        *(plan, replace(layout, whole=whole)),
        warps=warps,
        stages=2 if plan.resident and not whole else 1,
        registers=windows.registers(plan),
    )
