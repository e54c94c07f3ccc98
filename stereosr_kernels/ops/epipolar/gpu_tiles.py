"""What the two passes of epipolar attention share on the GPU.

A program owns a tile of one view's pixels in one image row, and walks along the same row of the other view.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from stereosr_kernels.ops import tiles
from stereosr_kernels.runtime.tensors import PerView, pixel_count
from stereosr_kernels.runtime.tiling import ceil_div


class Tiling(NamedTuple):
    own: int
    other: int
    block: int
    tail: int

    def programs(self, stacked_shape: tuple[int, ...]) -> int:
        images, channels, height, width = stacked_shape
        return images * height * ceil_div(width, self.own) * ceil_div(channels, self.block + self.tail)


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
def store_slab(
    out: tl.tensor, first: tl.tensor, live: tl.tensor, channels: tl.tuple, totals: tl.tuple, C: tl.constexpr
) -> None:
    for piece in tl.static_range(len(channels)):
        tiles.store(tiles.pixel_rows(out, first, live.shape[0], C), live, channels[piece], C, totals[piece])
