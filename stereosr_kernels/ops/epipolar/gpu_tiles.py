"""What the two passes of epipolar attention share on the GPU.

A program owns a tile of one view's pixels in one image row, and walks along the same row of the other view. Its results
are a slab of channels, in a block and a tail; only maps too wide for registers need several slabs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import tiles
from stereosr_kernels.runtime.gpu import ceil_div, pixel_count, split
from stereosr_kernels.runtime.tensors import PerView

LOG2_E = tl.constexpr(1.4426950408889634)


class Tiling(NamedTuple):
    own: int
    other: int
    block: int
    tail: int

    def programs(self, stacked: Tensor) -> int:
        images, channels, height, width = stacked.shape
        return images * height * ceil_div(width, self.own) * ceil_div(channels, self.block + self.tail)


def slab(channels: int, widest: int) -> tuple[int, int]:
    """The block and the tail of the narrowest equal slabs that cover the channels, none wider than `widest`."""
    return split(ceil_div(channels, ceil_div(channels, widest)), 128)


def right_start(maps: PerView) -> int:
    """The pixel at which the right view starts in the last of the maps."""
    return 0 if len(maps) == 2 else pixel_count(maps[0]) // 2


@triton.jit
def locate(width: tl.tensor, C: tl.constexpr, OWN: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    """This program's view, its row's first pixel within a view, its first column, and its channels.

    Both views of a row are neighbours in the grid, so each finds the other's maps in the cache.
    """
    SLABS: tl.constexpr = (C + BLOCK + TAIL - 1) // (BLOCK + TAIL)
    tile, row_tiles = tl.program_id(0) // SLABS, tl.cdiv(width, OWN)
    channels = tiles.piece_channels(tl.program_id(0) % SLABS * (BLOCK + TAIL), BLOCK, TAIL)
    return tile // row_tiles % 2, (tile // row_tiles // 2).to(tl.int64) * width, tile % row_tiles * OWN, channels


@triton.jit
def view_rows(
    maps: tl.tuple, right_start: tl.tensor, view: tl.tensor, first: tl.tensor, PIXELS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return tiles.pixel_rows(tiles.of_view(maps, view), view * right_start + first, PIXELS, C)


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


@triton.jit
def store_slab(
    out: tl.tensor, first: tl.tensor, live: tl.tensor, channels: tl.tuple, totals: tl.tuple, C: tl.constexpr
) -> None:
    for piece in tl.static_range(len(channels)):
        tiles.store(tiles.pixel_rows(out, first, live.shape[0], C), live, channels[piece], C, totals[piece])
