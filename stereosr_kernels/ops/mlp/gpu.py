"""The feed-forward step in Triton. A program holds whole pixels of the result and walks along the hidden channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import pointwise, tiles
from stereosr_kernels.ops.attention_tiles import zero_slab
from stereosr_kernels.ops.mlp.arguments import NormMlp
from stereosr_kernels.ops.pointwise.gpu_source import Source, locate, read, read_map, source_of
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.precision import layer_allows_tf32
from stereosr_kernels.runtime.tensors import pixel_count
from stereosr_kernels.runtime.tiling import ceil_div, products, split, view_tiling

WIDEST = 192
"""The widest pixels whose results fit a program's registers. Wider layers run as two 1x1 convolutions."""


@triton.jit
def _add_product(
    total: tl.tensor, tile: tl.tensor, weights: tl.tuple, channel: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """`total + tile @ weights^T` over some input channels, for the (rows, live) of a weight."""
    block = tiles.load(weights[0], weights[1], channel, PLAN.channels).to(PLAN.dtype)
    return tiles.dot(tile, tl.trans(block), total, PLAN)


@kernel
def _norm_mlp(
    out: tl.tensor,
    source: Source,
    weights: tl.tuple,
    bias: tl.tuple,
    out_weights: tl.tuple,
    out_bias: tl.tuple,
    residual: tl.tensor,
    view_pixels: tl.int64,
    view_tiles: tl.int32,
    PLAN: tl.constexpr,
    MOMENTS: tl.constexpr,
    D: tl.constexpr,
    PIXELS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    view = tl.program_id(0) // view_tiles
    first, live = tiles.pixel_tile(view, tl.program_id(0) % view_tiles, view_pixels, PIXELS)
    place = locate(source, view, first, live, (), MOMENTS)
    weight, out_weight = tiles.of_view(weights, view), tiles.of_view(out_weights, view)
    channels = tiles.piece_channels(0, BLOCK, TAIL)
    inputs: tl.tuple = ()
    if PLAN.resident:
        for piece in tl.static_range(len(channels)):
            inputs = inputs + (read(source, place, channels[piece], C).to(PLAN.dtype),)

    totals = zero_slab(PIXELS, channels)
    # Hoisting addresses out of this loop would take the registers that the totals need.
    for start in tl.range(0, D, STEP, disable_licm=True):
        unit = start + tl.arange(0, STEP)
        rows = weight + unit * C, unit < D
        hidden = tl.zeros((PIXELS, STEP), tl.float32)
        if PLAN.resident:
            for piece in tl.static_range(len(channels)):
                hidden = _add_product(hidden, inputs[piece], rows, channels[piece], PLAN)
        else:
            for offset in range(0, C, PLAN.block):
                channel = offset + tl.arange(0, PLAN.block)
                hidden = _add_product(hidden, read(source, place, channel, C), rows, channel, PLAN)
        if bias is not None:
            hidden += tiles.load_vector(bias, view, unit, D)[None, :]
        activated = (hidden * tiles.normal_cdf(hidden)).to(PLAN.dtype)
        sums: tl.tuple = ()
        for piece in tl.static_range(len(channels)):
            block = tiles.load(out_weight + channels[piece] * D, channels[piece] < C, unit, D).to(PLAN.dtype)
            sums = sums + (tiles.dot(activated, tl.trans(block), totals[piece], PLAN),)
        totals = sums

    # The tail goes first, to free registers for the block's residual.
    for piece in tl.static_range(len(channels) - 1, -1, -1):
        total = totals[piece]
        if out_bias is not None:
            total += tiles.load_vector(out_bias, view, channels[piece], C)[None, :]
        if residual is not None:
            total += read_map(residual, place, channels[piece], C).to(tl.float32)
        tiles.store(tiles.pixel_rows(out, first, PIXELS, C), live, channels[piece], C, total)


def norm_mlp(out: Tensor, a: NormMlp) -> None:
    channels, views = out.shape[1], len(a.weight)
    if channels > WIDEST:
        hidden = torch.ops.aten.gelu_(pointwise.evaluate(a.expansion()))
        pointwise.forward(a.contraction(hidden), [out])
        return
    plan = products(channels, a.dtype, layer_allows_tf32(a.weight[0]))
    # Resident pixels are read once, for the norm's statistics too, but the very widest would then spill on sm_80.
    moments = plan if plan.resident and channels < WIDEST else products(channels, a.x.dtype, True)
    pixels, step = (128, 32) if plan.resident else (64, 16)
    if channels > 128 and a.residual is None:
        step = 16  # At 32, Triton 3.6 spills this variant on sm_80.
    # Every program reads both weights whole. Cast beforehand, they go straight from the cache to the tensor cores.
    weights, out_weights = (pair([weight.to(a.dtype) for weight in layer]) for layer in (a.weight, a.out_weight))
    view_pixels, view_tiles = view_tiling(out, views, pixels)
    launch(
        _norm_mlp,
        views * view_tiles,
        out,
        *(source_of(a.expansion()), weights, pair(a.bias), out_weights, pair(a.out_bias), a.residual),
        *(view_pixels, view_tiles),
        *(plan, moments, a.weight[0].shape[0], pixels, step, *split(channels, 128)),
        warps=8,
        stages=2 if plan.resident else 1,
    )


@kernel
def _gelu_gradients(
    x: tl.tensor, grad: tl.tensor, pixels: tl.int64, D: tl.constexpr, PIXELS: tl.constexpr, SLAB: tl.constexpr
) -> None:
    SLABS: tl.constexpr = (D + SLAB - 1) // SLAB
    channel = tl.program_id(0) % SLABS * SLAB + tl.arange(0, SLAB)
    first, live = tiles.pixel_tile(tl.full((), 0, tl.int32), tl.program_id(0) // SLABS, pixels, PIXELS)
    values, grads = tiles.pixel_rows(x, first, PIXELS, D), tiles.pixel_rows(grad, first, PIXELS, D)
    value = tiles.load(values, live, channel, D).to(tl.float32)
    incoming = tiles.load(grads, live, channel, D).to(tl.float32)
    tiles.store(values, live, channel, D, value * tiles.normal_cdf(value))
    tiles.store(grads, live, channel, D, incoming * tiles.gelu_slope(value))


def gelu_gradients(x: Tensor, grad: Tensor) -> None:
    channels, count, pixels, slab = x.shape[1], pixel_count(x), 16, 128
    launch(_gelu_gradients, ceil_div(count, pixels) * ceil_div(channels, slab), x, grad, count, channels, pixels, slab)
