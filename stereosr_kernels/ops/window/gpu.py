"""Window attention in Triton, with an online softmax. A program owns some queries of one head in one window."""

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops.epipolar import gpu_tiles as rows
from stereosr_kernels.ops.window import gpu_tiles as windows
from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.ops.window.gpu_backward import gradients
from stereosr_kernels.runtime.gpu import kernel, launch

__all__ = ["attend", "gradients"]

# A finite first peak, since a table may hold minus infinity for a whole tile of keys.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _absorb(
    state: tl.tuple, scores: tl.tensor, values: tl.tensor, present: tl.tensor, channels: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """A softmax's (peak, denominator, weighted values) after one more tile of keys."""
    peak, denominator, totals = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * rows.LOG2_E)
    weights = tl.exp2(scores * rows.LOG2_E - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    totals = rows.add_weighted(rows.scale_slab(totals, decay[:, None]), weights, values, present, channels, PLAN)
    return new_peak, denominator * decay + tl.sum(weights, 1), totals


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
    TILES: tl.constexpr,
) -> None:
    sizes = height, width, roll_y, roll_x, mask_y, mask_x
    place, head, group, channels = windows.locate(sizes, L.own_tiles // TILES, L)
    owned: tl.tuple = ()
    states: tl.tuple = ()
    for tile in tl.static_range(TILES):
        query = (group * TILES + tile) * L.own + tl.arange(0, L.own)
        own = windows.tokens_at(place, query, L)
        owned = owned + ((query, own, rows.operand(windows.head_rows(x, own, head, 0, 3, L), own[1], PLAN)),)
        lowest = tl.full((L.own,), _LOWEST, tl.float32)
        states = states + ((lowest, tl.zeros_like(lowest), rows.zero_slab(L.own, channels)),)

    for start in range(0, L.tokens, L.other):
        key = start + tl.arange(0, L.other)
        other = windows.tokens_at(place, key, L)
        keys = rows.operand(windows.head_rows(x, other, head, 1, 3, L), other[1], PLAN)
        values = windows.head_rows(x, other, head, 2, 3, L)
        updated: tl.tuple = ()
        for tile in tl.static_range(TILES):
            biases = windows.bias(table, head, owned[tile][0][:, None], key[None, :], L)
            inner = rows.inner_products(owned[tile][2], keys, PLAN)
            scores = windows.scores(inner, scale, biases, owned[tile][1], other)
            updated = updated + (_absorb(states[tile], scores, values, other[1], channels, PLAN),)
        states = updated

    for tile in tl.static_range(TILES):
        own = owned[tile][1]
        peak, denominator, totals = states[tile]
        result = rows.scale_slab(totals, 1.0 / denominator[:, None])
        windows.store_head(windows.head_rows(out, own, head, 0, 1, L), own[1], channels, result, L)
        first_slab = tl.program_id(0) % L.slabs == 0
        tl.store(log_sums + own[0] * L.heads + head, peak + tl.log2(denominator), own[1] & first_slab)


def attend(out: Tensor, log_sums: Tensor, a: WindowAttention) -> None:
    plan, layout, warps = windows.plan_for(a)
    # Where registers allow, one program takes all of a window's queries, and reads its keys and values only once.
    tiles = layout.own_tiles if layout.own == layout.other == 32 and layout.own_tiles <= 3 else 1
    launch(
        _attend_windows,
        windows.window_count(a) * layout.heads * layout.own_tiles // tiles * layout.slabs,
        out,
        *(log_sums, a.x, a.table[0], a.scale, *windows.sizes_of(a)),
        *(plan, layout, tiles),
        warps=warps,
    )
