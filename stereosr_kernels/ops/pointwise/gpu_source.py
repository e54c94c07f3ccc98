"""How the GPU kernels read a 1x1 convolution's input f(x): a map, after its norm or its gains."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.runtime.gpu import Pair, pair


class Source(NamedTuple):
    x: Tensor
    norm: tuple[Pair, Pair] | None = None
    eps: float = 0.0
    gain: Tensor | None = None
    pooled_gain: Tensor | None = None
    channel_gain: Pair = None


def source_of(a: Pointwise) -> Source:
    norm = (pair(a.norm_weight), pair(a.norm_bias)) if a.norm_weight else None
    return Source(a.x, norm, a.eps, a.gain, a.pooled_gain)


def sizes_of(a: Pointwise) -> tuple[int, ...]:
    """The height and width of the image, then of its pooled gain."""
    return (*a.x.shape[2:], *(a.x if a.pooled_gain is None else a.pooled_gain).shape[2:])


@triton.jit
def _box(position: tl.tensor, size: tl.tensor, boxes: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position - (size - boxes) // 2, 0), boxes - 1)


@triton.jit
def _pooled_pixels(first: tl.tensor, sizes: tl.tuple, PIXELS: tl.constexpr) -> tl.tensor:
    """The pixel of the pooled gain that each pixel of a tile reads. Only scalars need 64-bit division."""
    height, width, pooled_height, pooled_width = sizes
    line = first // width
    column = (first % width).to(tl.int32) + tl.arange(0, PIXELS)
    row = (line % height).to(tl.int32) + column // width
    pooled_line = (line // height + row // height) * pooled_height + _box(row % height, height, pooled_height)
    return pooled_line * pooled_width + _box(column % width, width, pooled_width)


@triton.jit
def locate(
    source: Source, view: tl.tensor, first: tl.tensor, live: tl.tensor, sizes: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """What `read` needs to know of a tile's pixels, whichever channels it reads."""
    place: tl.tuple = (view, first, live)
    if source.norm is not None:
        rows = tiles.pixel_rows(source.x, first, live.shape[0], PLAN.channels)
        place = place + (tiles.statistics(rows, live, source.eps, PLAN),)
    elif source.pooled_gain is not None:
        place = place + (_pooled_pixels(first, sizes, live.shape[0]),)
    return place


@triton.jit
def read_map(x: tl.tensor, place: tl.tuple, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tiles.load(tiles.pixel_rows(x, place[1], place[2].shape[0], C), place[2], channel, C)


@triton.jit
def read_gain(
    source: Source, place: tl.tuple, channel: tl.tensor, C: tl.constexpr, gain: tl.tensor = None
) -> tl.tensor:
    """`gain + pooled_gain`, of which at least one is present. A `gain` that is given stands for the source's."""
    if gain is None and source.gain is not None:
        gain = read_map(source.gain, place, channel, C).to(tl.float32)
    if source.pooled_gain is not None:
        pooled = tiles.load(source.pooled_gain + place[3] * C, place[2], channel, C).to(tl.float32)
        gain = pooled if gain is None else pooled + gain
    return gain


@triton.jit
def read(source: Source, place: tl.tuple, channel: tl.tensor, C: tl.constexpr, gain: tl.tensor = None) -> tl.tensor:
    """A tile of f(x). Padded channels are zero; pixels that are not live are finite."""
    tile = read_map(source.x, place, channel, C)
    if source.norm is not None:
        tile = tiles.affine(tiles.standardised(tile, place[3]), source.norm, place[0], channel, C)
    if source.gain is not None or source.pooled_gain is not None:
        tile = tile.to(tl.float32) * read_gain(source, place, channel, C, gain)
    if source.channel_gain is not None:
        tile = tile.to(tl.float32) * tiles.load_vector(source.channel_gain, place[0], channel, C)[None, :]
    return tile
