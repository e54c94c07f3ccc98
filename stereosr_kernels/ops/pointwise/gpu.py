"""The 1x1 convolution in Triton.

A program whose pixels stay on chip reads them once and writes every slab of outputs. Wider pixels stream through one
program for each slab; these are neighbours, so their repeated reads hit the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import pointwise, tiles
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.ops.pointwise.gpu_backward import gain_gradients, weight_gradients
from stereosr_kernels.ops.pointwise.gpu_result import project_resident, resident_product, weight_tile, write
from stereosr_kernels.ops.pointwise.gpu_source import Source, locate, read, sizes_of, source_of
from stereosr_kernels.runtime.gpu import Pair, kernel, launch, pair
from stereosr_kernels.runtime.precision import layer_allows_tf32
from stereosr_kernels.runtime.tiling import Products, ceil_div, padded, products, view_tiling

__all__ = ["gain_gradients", "project", "project_back", "weight_gradients"]


@triton.jit
def _project_gain(
    source: Source, place: tl.tuple, weights: tl.tuple, bias: tl.tuple, channel: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    view, first, live = place[0], place[1], place[2]
    pixels = tiles.load_resident(tiles.pixel_rows(source.gain, first, live.shape[0], PLAN.channels), live, PLAN)
    gain = resident_product(pixels, tiles.of_view(weights, view), channel, PLAN, PLAN.channels, False)
    if bias is not None:
        gain += tiles.load_vector(bias, view, channel, PLAN.channels)[None, :]
    return gain


@kernel
def _project(
    out: tl.tensor,
    source: Source,
    weights: tl.tuple,
    bias: tl.tuple,
    scale: tl.tuple,
    residual: tl.tensor,
    gain_weights: tl.tuple,
    gain_bias: tl.tuple,
    view_pixels: tl.int64,
    view_tiles: tl.int32,
    height: tl.int32,
    width: tl.int32,
    pooled_height: tl.int32,
    pooled_width: tl.int32,
    PLAN: tl.constexpr,
    D: tl.constexpr,
    BACK: tl.constexpr,
    PIXELS: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    SHARING: tl.constexpr = 1 if PLAN.resident else (D + SLAB - 1) // SLAB
    tile = tl.program_id(0) // SHARING
    view = tile // view_tiles
    first, live = tiles.pixel_tile(view, tile % view_tiles, view_pixels, PIXELS)
    place = locate(source, view, first, live, (height, width, pooled_height, pooled_width), PLAN)
    weight = tiles.of_view(weights, view)

    if PLAN.resident:
        channels = tiles.piece_channels(0, PLAN.block, PLAN.tail)
        pieces: tl.tuple = ()
        for piece in tl.static_range(len(channels)):
            gain = (
                None
                if gain_weights is None
                else _project_gain(source, place, gain_weights, gain_bias, channels[piece], PLAN)
            )
            pieces = pieces + (read(source, place, channels[piece], C, gain).to(PLAN.dtype),)
        project_resident(out, pieces, weight, bias, scale, residual, place, PLAN, D, BACK, SLAB)
    else:
        output = tl.program_id(0) % SHARING * SLAB + tl.arange(0, SLAB)
        total = tl.zeros((PIXELS, SLAB), tl.float32)
        for start in range(0, PLAN.tail_start, PLAN.block):
            block = start + tl.arange(0, PLAN.block)
            total = tiles.dot(
                read(source, place, block, C), weight_tile(weight, block, output, C, D, BACK), total, PLAN
            )
        if PLAN.tail > 0:
            last = PLAN.tail_start + tl.arange(0, PLAN.tail)
            total = tiles.dot(read(source, place, last, C), weight_tile(weight, last, output, C, D, BACK), total, PLAN)
        write(out, total, bias, scale, residual, place, output, D)


def _register_budget(source: Source, tensor_cores: bool, looping: bool, slab: int) -> int | None:
    """For the forms that ptxas would squeeze until they spill."""
    normalised, unaligned = source.norm is not None, source.x.shape[1] % 16 != 0
    if not tensor_cores:
        return 255 if normalised or unaligned or source.gain is not None else None
    if looping and normalised and unaligned and source.x.element_size() == 2:
        return 255
    scaled = source.channel_gain is not None and slab <= 64
    return 128 if scaled or (looping and not normalised) else None


def _plan(inputs: int, outputs: int, a: Pointwise) -> Products:
    # Holding a wide pixel pays only if several slabs use it.
    return products(inputs, a.dtype, layer_allows_tf32(a.weight[0]), resident_bytes=384 if outputs > 64 else 192)


def _run(out: Tensor, source: Source, layers: tuple[Pair | Tensor, ...], a: Pointwise, back: bool) -> None:
    views, inputs, outputs = len(a.weight), source.x.shape[1], out.shape[1]
    plan = _plan(inputs, outputs, a)
    looping = plan.resident and outputs > 64
    widest = 128 if outputs <= 128 and plan.tensor_cores else 64
    slab = 32 if looping else min(widest, padded(outputs))
    pixels = 128 if plan.tensor_cores and inputs % 4 == outputs % 4 == 0 else 64
    view_pixels, view_tiles = view_tiling(out, views, pixels)
    # Each program reads the whole weight, and a large one in float32 would outweigh its pixels.
    weights = [weight.to(a.dtype) for weight in a.weight] if looping and inputs > 128 else a.weight
    launch(
        _project,
        views * view_tiles * (1 if plan.resident else ceil_div(outputs, slab)),
        out,
        *(source, pair(weights), *layers),
        *(view_pixels, view_tiles, *sizes_of(a)),
        *(plan, outputs, back, pixels, slab),
        warps=8,
        stages=2,
        registers=_register_budget(source, plan.tensor_cores, looping, slab),
    )


def project(out: Tensor, a: Pointwise) -> None:
    # Only narrow pixels leave registers for a second product.
    if a.gain_weight and not (a.x.shape[1] <= 64 and _plan(a.x.shape[1], out.shape[1], a).resident):
        a = a.with_gain(pointwise.evaluate(a.gain_projection()))
    layers = pair(a.bias), pair(a.scale), a.residual, pair(a.gain_weight), pair(a.gain_bias)
    _run(out, source_of(a), layers, a, back=False)


def project_back(out: Tensor, grad: Tensor, a: Pointwise) -> None:
    _run(out, Source(grad, channel_gain=pair(a.scale)), (None,) * 5, a, back=True)
