"""What the two passes of epipolar attention share in Triton.

A program takes BLOCK_M pixels of one view in one image row, and BLOCK_D + TAIL_D of their channels. It walks along the
same row of the other view, BLOCK_N pixels at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.tensors import pixel_count
from stereosr_kernels.triton_utils import tiles
from stereosr_kernels.triton_utils.launch import BothViews, Config
from stereosr_kernels.triton_utils.tiling import cdiv


class Program(NamedTuple):
    view: tl.tensor
    row_start: tl.tensor
    """The row's first pixel, within a view."""
    column: tl.tensor
    channels: tl.tuple


def program_count(a: Epipolar, config: Config) -> int:
    (images, channels, height, width), blocks = a.stacked_shape(), config.constexprs
    return images * height * cdiv(width, blocks["BLOCK_M"]) * cdiv(channels, blocks["BLOCK_D"] + blocks["TAIL_D"])


def sizes_of(a: Epipolar) -> dict[str, int]:
    """`right_start` is the pixel at which the right view starts in its tensor, which may hold both views."""
    view_pixels = pixel_count(a.x) * len(a.queries) // 2
    return {"right_start": view_pixels if len(a.queries) == 1 else 0, "view_pixels": view_pixels, "width": a.x.shape[3]}


@triton.jit
def this_program(
    width: tl.tensor, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, TAIL_D: tl.constexpr
) -> Program:
    """Both views of a row are neighbours in the grid, so each finds the other's pixels in the cache."""
    SPLITS: tl.constexpr = (C + BLOCK_D + TAIL_D - 1) // (BLOCK_D + TAIL_D)
    tile, row_tiles = tl.program_id(0) // SPLITS, tl.cdiv(width, BLOCK_M)
    channels = tiles.chunk_channels(tl.program_id(0) % SPLITS * (BLOCK_D + TAIL_D), BLOCK_D, TAIL_D)
    view = tile // row_tiles % 2
    return Program(view, (tile // row_tiles // 2).to(tl.int64) * width, tile % row_tiles * BLOCK_M, channels)


@triton.jit
def view_ptrs(
    x: BothViews, right_start: tl.tensor, view: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Pointers to consecutive pixels of one view, from its pixel `first` on."""
    return tiles.pixel_ptrs(tiles.select_view(x, view), view * right_start + first, BLOCK, C)
