"""LayerNorm in Triton. A tile holds whole pixels, so each map is read once."""

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import partial_sums, tiles
from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.tensors import new_floats
from stereosr_kernels.runtime.tiling import ceil_div, padded, tiles_per_program, view_tiling


@triton.jit
def _standardise(rows: tl.tensor, live: tl.tensor, channel: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The pixels at zero mean and unit variance, and their inverse deviations."""
    tile = tiles.load(rows, live, channel, C).to(tl.float32)
    tile = tiles.centred(tile, tl.sum(tile, 1) / C, channel, C)
    inverse = tl.where(live, tl.rsqrt(tl.sum(tile * tile, 1) / C + eps), 0.0)[:, None]
    return tile * inverse, inverse


@kernel
def _normalise(
    out: tl.tensor,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float32,
    view_pixels: tl.int64,
    view_tiles: tl.int32,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    view = tl.program_id(0) // view_tiles
    first, live = tiles.pixel_tile(view, tl.program_id(0) % view_tiles, view_pixels, PIXELS)
    channel = tl.arange(0, LANES)
    tile, _ = _standardise(tiles.pixel_rows(x, first, PIXELS, C), live, channel, eps, C)
    tiles.store(tiles.pixel_rows(out, first, PIXELS, C), live, channel, C, tiles.affine(tile, norm, view, channel, C))


@kernel
def _norm_gradients(
    x_grad: tl.tensor,
    partial: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    eps: tl.float32,
    view_pixels: tl.int64,
    parts: tl.int32,
    part_tiles: tl.int32,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    view, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    channel = tl.arange(0, LANES)
    weight = tiles.load_vector(weights, view, channel, C)[None, :]
    weight_sums = tl.zeros((PIXELS, LANES), tl.float32)
    bias_sums = tl.zeros((PIXELS, LANES), tl.float32)
    for step in tl.range(part_tiles, num_stages=3 if LANES <= 2048 else 1):
        first, live = tiles.pixel_tile(view, part * part_tiles + step, view_pixels, PIXELS)
        tile, inverse = _standardise(tiles.pixel_rows(x, first, PIXELS, C), live, channel, eps, C)
        incoming = tiles.load(tiles.pixel_rows(grad, first, PIXELS, C), live, channel, C).to(tl.float32)
        weight_sums += incoming * tile
        bias_sums += incoming
        scaled = incoming * weight
        along = tl.sum(scaled, 1)[:, None] + tile * tl.sum(scaled * tile, 1)[:, None]
        tiles.store(tiles.pixel_rows(x_grad, first, PIXELS, C), live, channel, C, (scaled - along / C) * inverse)
    sums = partial + tl.program_id(0).to(tl.int64) * 2 * C + channel
    tl.store(sums, tl.sum(weight_sums, 0), channel < C)
    tl.store(sums + C, tl.sum(bias_sums, 0), channel < C)


def _tile(channels: int) -> tuple[int, int]:
    """Pixels and lanes of a tile."""
    lanes = padded(channels)
    return max(1, 2048 // lanes), lanes


def normalise(out: Tensor, a: LayerNorm) -> None:
    views, channels = len(a.norm_weight), a.x.shape[1]
    pixels, lanes = _tile(channels)
    view_pixels, view_tiles = view_tiling(a.x, views, pixels)
    norm = pair(a.norm_weight), pair(a.norm_bias)
    launch(_normalise, views * view_tiles, out, a.x, norm, a.eps, view_pixels, view_tiles, channels, pixels, lanes)


def gradients(x_grad: Tensor, grad: Tensor, a: LayerNorm) -> tuple[Tensor, Tensor]:
    views, channels = len(a.norm_weight), a.x.shape[1]
    pixels, lanes = _tile(channels)
    view_pixels, view_tiles = view_tiling(a.x, views, pixels)
    part_tiles = tiles_per_program(view_tiles, views)
    parts = ceil_div(view_tiles, part_tiles)
    partial = new_floats(a.x, views, parts, 2 * channels)
    operands = x_grad, partial, grad, a.x, pair(a.norm_weight), a.eps
    launch(_norm_gradients, views * parts, *operands, view_pixels, parts, part_tiles, channels, pixels, lanes, warps=8)
    return partial_sums.finish(partial, channels)
