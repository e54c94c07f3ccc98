"""The prologue of a 1x1 convolution in Triton: its input f(x) is a feature map, after its norm or its gains."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.triton_utils import layer_norm, tiles
from stereosr_kernels.triton_utils.launch import BothViews
from stereosr_kernels.triton_utils.layer_norm import Affine, Statistics, affine_of
from stereosr_kernels.triton_utils.tiles import Pixels


class Source(NamedTuple):
    x: Tensor
    norm: Affine | None = None
    eps: float = 0.0
    gain: Tensor | None = None
    pooled_gain: Tensor | None = None
    channel_gain: BothViews | None = None


class Sizes(NamedTuple):
    """Of the image and of its pooled gain. A kernel takes them one by one, or Triton would specialise on them."""

    height: tl.tensor
    width: tl.tensor
    pooled_height: tl.tensor
    pooled_width: tl.tensor


class SourceRows(NamedTuple):
    """What `load_source` needs to know of a tile's pixels, whichever channels it reads. An absent part is `()`."""

    pixels: Pixels
    stats: Statistics
    pooled_pixels: tl.tensor


def source_of(a: Pointwise) -> Source:
    return Source(a.x, affine_of(a.norm_weight, a.norm_bias), a.eps, a.gain, a.pooled_gain)


def sizes_of(a: Pointwise) -> dict[str, int]:
    return Sizes(*a.x.shape[2:], *(a.x if a.pooled_gain is None else a.pooled_gain).shape[2:])._asdict()


@triton.jit
def _box(position: tl.tensor, size: tl.tensor, boxes: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position - (size - boxes) // 2, 0), boxes - 1)


@triton.jit
def _pooled_pixels(first: tl.tensor, sizes: Sizes, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The pixel of the pooled gain that each pixel of a tile reads. Only scalars need 64-bit division."""
    height, width, pooled_height, pooled_width = sizes
    line = first // width
    column = (first % width).to(tl.int32) + tl.arange(0, BLOCK_M)
    row = (line % height).to(tl.int32) + column // width
    pooled_line = (line // height + row // height) * pooled_height + _box(row % height, height, pooled_height)
    return pooled_line * pooled_width + _box(column % width, width, pooled_width)


@triton.jit
def source_rows(source: Source, pixels: Pixels, sizes: Sizes, PLAN: tl.constexpr) -> SourceRows:
    """Only a source with a pooled gain needs `sizes`."""
    BLOCK_M: tl.constexpr = pixels.mask.shape[0]
    stats: tl.tuple = ()
    pooled_pixels: tl.tuple = ()
    if source.norm is not None:
        x_ptrs = tiles.pixel_ptrs(source.x, pixels.first, BLOCK_M, PLAN.channels)
        stats = layer_norm.statistics(x_ptrs, pixels.mask, source.eps, PLAN)
    elif source.pooled_gain is not None:
        pooled_pixels = _pooled_pixels(pixels.first, sizes, BLOCK_M)
    return SourceRows(pixels, stats, pooled_pixels)


@triton.jit
def load_gain(
    source: Source, rows: SourceRows, channel: tl.tensor, C: tl.constexpr, gain: tl.tensor = None
) -> tl.tensor:
    """`gain + pooled_gain`, of which at least one is present. A `gain` that is given stands for the source's."""
    if gain is None and source.gain is not None:
        gain = tiles.load_pixels(source.gain, rows.pixels, channel, C).to(tl.float32)
    if source.pooled_gain is not None:
        pooled = tiles.load(source.pooled_gain + rows.pooled_pixels * C, rows.pixels.mask, channel, C).to(tl.float32)
        gain = pooled if gain is None else pooled + gain
    return gain


@triton.jit
def load_source(
    source: Source, rows: SourceRows, channel: tl.tensor, C: tl.constexpr, gain: tl.tensor = None
) -> tl.tensor:
    """A tile of f(x). Padded channels are zero, and masked pixels finite."""
    view = rows.pixels.view
    x = tiles.load_pixels(source.x, rows.pixels, channel, C)
    if source.norm is not None:
        x = layer_norm.apply_affine(layer_norm.standardise(x, rows.stats), source.norm, view, channel, C)
    if source.gain is not None or source.pooled_gain is not None:
        x = x.to(tl.float32) * load_gain(source, rows, channel, C, gain)
    if source.channel_gain is not None:
        x = x.to(tl.float32) * tiles.load_vector(source.channel_gain, view, channel, C)[None, :]
    return x
