"""LayerNorm in Triton. A tile holds whole pixels, so each map is read once."""

import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import partial_sums, tiles
from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.tensors import new_floats
from stereosr_kernels.runtime.tiling import Products, ceil_div, padded, tiles_per_program, view_tiling


@kernel
def _normalise(
    out: tl.tensor,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float32,
    view_pixels: tl.int64,
    view_tiles: tl.int32,
    PLAN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    LANES: tl.constexpr = PLAN.block
    view = tl.program_id(0) // view_tiles
    first, live = tiles.pixel_tile(view, tl.program_id(0) % view_tiles, view_pixels, PIXELS)
    channel = tl.arange(0, LANES)
    rows = tiles.pixel_rows(x, first, PIXELS, C)
    moments = tiles.statistics(rows, live, eps, PLAN)
    tile = tiles.standardised(tiles.load(rows, live, channel, C), moments)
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
    PLAN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    LANES: tl.constexpr = PLAN.block
    view, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    channel = tl.arange(0, LANES)
    weight = tiles.load_vector(weights, view, channel, C)[None, :]
    weight_sums = tl.zeros((PIXELS, LANES), tl.float32)
    bias_sums = tl.zeros((PIXELS, LANES), tl.float32)
    for step in tl.range(part_tiles, num_stages=3 if LANES <= 2048 else 1):
        first, live = tiles.pixel_tile(view, part * part_tiles + step, view_pixels, PIXELS)
        rows = tiles.pixel_rows(x, first, PIXELS, C)
        moments = tiles.statistics(rows, live, eps, PLAN)
        tile = tiles.standardised(tiles.load(rows, live, channel, C), moments)
        incoming = tiles.load(tiles.pixel_rows(grad, first, PIXELS, C), live, channel, C).to(tl.float32)
        weight_sums += incoming * tile
        bias_sums += incoming
        scaled = incoming * weight
        along = tl.sum(scaled, 1)[:, None] + tile * tl.sum(scaled * tile, 1)[:, None]
        tiles.store(
            tiles.pixel_rows(x_grad, first, PIXELS, C), live, channel, C, (scaled - along / C) * moments[1][:, None]
        )
    sums = partial + tl.program_id(0).to(tl.int64) * 2 * C + channel
    tl.store(sums, tl.sum(weight_sums, 0), channel < C)
    tl.store(sums + C, tl.sum(bias_sums, 0), channel < C)


def _tile(channels: int) -> tuple[int, Products]:
    """The pixels of a tile, and its one block of channels."""
    lanes = padded(channels)
    return max(1, 2048 // lanes), Products(channels, lanes, 0, channels, tl.float32, "ieee", False, True)


def normalise(out: Tensor, a: LayerNorm) -> None:
    views, channels = len(a.norm_weight), a.x.shape[1]
    pixels, plan = _tile(channels)
    view_pixels, view_tiles = view_tiling(a.x, views, pixels)
    norm = pair(a.norm_weight), pair(a.norm_bias)
    launch(_normalise, views * view_tiles, out, a.x, norm, a.eps, view_pixels, view_tiles, plan, pixels)


def gradients(x_grad: Tensor, grad: Tensor, a: LayerNorm) -> tuple[Tensor, Tensor]:
    views, channels = len(a.norm_weight), a.x.shape[1]
    pixels, plan = _tile(channels)
    view_pixels, view_tiles = view_tiling(a.x, views, pixels)
    part_tiles = tiles_per_program(view_tiles, views)
    parts = ceil_div(view_tiles, part_tiles)
    partial = new_floats(a.x, views, parts, 2 * channels)
    operands = x_grad, partial, grad, a.x, pair(a.norm_weight), a.eps
    launch(_norm_gradients, views * parts, *operands, view_pixels, parts, part_tiles, plan, pixels, warps=8)
    return partial_sums.finish(partial, channels)
