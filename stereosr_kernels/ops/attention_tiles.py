"""Triton routines that both kinds of attention share. The MLP is shaped like them too.

A program's results are a *slab* of channels, in a block and a tail. Maps too wide for registers need several slabs.
"""

import triton
import triton.language as tl

from stereosr_kernels.ops import tiles
from stereosr_kernels.runtime.tiling import ceil_div, split

LOG2_E = tl.constexpr(1.4426950408889634)


def slab(channels: int, widest: int) -> tuple[int, int]:
    """The block and the tail of the narrowest equal slabs that cover the channels, none wider than `widest`."""
    return split(ceil_div(channels, ceil_div(channels, widest)), 128)


@triton.jit
def operand(rows: tl.tensor, live: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Some pixels of a map, ready for `inner_products`."""
    return rows, live, tiles.load_resident(rows, live, PLAN)


@triton.jit
def _add_streamed(
    total: tl.tensor, own: tl.tuple, other: tl.tuple, channel: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    others = tiles.load(other[0], other[1], channel, PLAN.channels).to(PLAN.dtype)
    return tiles.dot(tiles.load(own[0], own[1], channel, PLAN.channels), tl.trans(others), total, PLAN)


@triton.jit
def inner_products(own: tl.tuple, other: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """`own @ other^T` over all channels."""
    total = tl.zeros((own[0].shape[0], other[0].shape[0]), tl.float32)
    if PLAN.resident:
        for piece in tl.static_range(len(own[2])):
            total = tiles.dot(own[2][piece], tl.trans(other[2][piece]), total, PLAN)
    else:
        for start in range(0, PLAN.tail_start, PLAN.block):
            total = _add_streamed(total, own, other, start + tl.arange(0, PLAN.block), PLAN)
        if PLAN.tail > 0:
            total = _add_streamed(total, own, other, PLAN.tail_start + tl.arange(0, PLAN.tail), PLAN)
    return total


@triton.jit
def zero_slab(OWN: tl.constexpr, channels: tl.tuple) -> tl.tuple:
    totals: tl.tuple = ()
    for piece in tl.static_range(len(channels)):
        totals = totals + (tl.zeros((OWN, channels[piece].shape[0]), tl.float32),)
    return totals


@triton.jit
def scale_slab(totals: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for piece in tl.static_range(len(totals)):
        scaled = scaled + (totals[piece] * factor,)
    return scaled


@triton.jit
def add_weighted(
    totals: tl.tuple, weights: tl.tensor, rows: tl.tensor, live: tl.tensor, channels: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """`totals + weights @ pixels` on a slab's channels."""
    sums: tl.tuple = ()
    for piece in tl.static_range(len(channels)):
        sums = sums + (tiles.dot(weights, tiles.load(rows, live, channels[piece], PLAN.channels), totals[piece], PLAN),)
    return sums
