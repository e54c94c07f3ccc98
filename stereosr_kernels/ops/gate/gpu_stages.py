"""The stages of the norm-gate kernel, on one image row of a strip.

Hidden tiles are channels x pixels, [BLOCK_N, BLOCK_M]. A thread then holds few channels, so the nine taps of each fit
in its registers. The gate's two inputs are its *halves*; with no gate there is one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from stereosr_kernels.ops.pointwise.gpu_source import Source, load_source, source_rows
from stereosr_kernels.triton_utils import layer_norm, matmul, tiles
from stereosr_kernels.triton_utils.launch import BothViews
from stereosr_kernels.triton_utils.tiles import Pixels


class Projection(NamedTuple):
    """One half of the 1x1 convolution."""

    weight_ptrs: tl.tensor
    weight: tl.tuple
    """[BLOCK_N, C] in chunks, with the norm's weight folded in, or nothing if the plan streams the channels."""
    bias: tl.tensor


class TapRow(NamedTuple):
    """One row of a 3x3 filter, each tap [BLOCK_N, 1]."""

    left: tl.tensor
    centre: tl.tensor
    right: tl.tensor


class Stencil(NamedTuple):
    top: TapRow
    middle: TapRow
    bottom: TapRow
    bias: tl.tensor


class Half(NamedTuple):
    projection: Projection
    stencil: Stencil
    """`()` without a depthwise step."""


class Shifts(NamedTuple):
    """Multiplying a tile by these [BLOCK_M, BLOCK_M] matrices gives each pixel its left and its right neighbour."""

    left: tl.tensor
    right: tl.tensor


@triton.jit
def _load_bias(biases: BothViews, view: tl.tensor, unit: tl.tensor, unit_mask: tl.tensor) -> tl.tensor:
    bias = tl.zeros(unit.shape, tl.float32)
    if biases is not None:
        bias = tl.load(tiles.select_view(biases, view) + unit, unit_mask, other=0.0).to(tl.float32)
    return bias


@triton.jit
def _load_projection(
    source: Source,
    weight_ptr: tl.tensor,
    biases: BothViews,
    view: tl.tensor,
    unit: tl.tensor,
    unit_mask: tl.tensor,
    PLAN: tl.constexpr,
) -> Projection:
    weight_ptrs = weight_ptr + unit * PLAN.channels
    bias = _load_bias(biases, view, unit, unit_mask)
    weight: tl.tuple = ()
    if PLAN.resident:
        channels = tiles.chunk_channels(0, PLAN.block, PLAN.tail)
        for chunk in tl.static_range(len(channels)):
            tile = tiles.load(weight_ptrs, unit_mask, channels[chunk], PLAN.channels).to(tl.float32)
            if source.norm is not None:
                norm_bias = tiles.load_vector(source.norm.bias, view, channels[chunk], PLAN.channels)
                bias += tl.sum(tile * norm_bias[None, :], 1)
                tile *= tiles.load_vector(source.norm.weight, view, channels[chunk], PLAN.channels)[None, :]
            weight = weight + (tile.to(PLAN.dtype),)
    return Projection(weight_ptrs, weight, bias)


@triton.jit
def _streamed_step(acc: tl.tuple, operands: tl.tuple, channel: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    source, rows, halves, unit_mask = operands
    x = tl.trans(load_source(source, rows, channel, PLAN.channels).to(PLAN.dtype))  # [chunk, BLOCK_M]
    updated: tl.tuple = ()
    for half in tl.static_range(len(halves)):
        weight = tiles.load(halves[half].projection.weight_ptrs, unit_mask, channel, PLAN.channels)
        updated = updated + (matmul.dot(weight, x, acc[half], PLAN),)
    return updated


@triton.jit
def project_row(source: Source, pixels: Pixels, halves: tl.tuple, unit_mask: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """`conv1x1(norm(x))` for each half."""
    rows = source_rows(source, pixels, None, PLAN)
    acc: tl.tuple = ()
    for half in tl.static_range(len(halves)):
        acc = acc + (
            tl.broadcast_to(halves[half].projection.bias[:, None], (unit_mask.shape[0], pixels.mask.shape[0])),
        )
    if PLAN.resident:
        channels = tiles.chunk_channels(0, PLAN.block, PLAN.tail)
        for chunk in tl.static_range(len(channels)):
            x = tiles.load_pixels(source.x, pixels, channels[chunk], PLAN.channels)
            if source.norm is not None:
                x = layer_norm.centre(x, rows.stats.mean, channels[chunk], PLAN.channels) * rows.stats.rstd[:, None]
            transposed = tl.trans(x.to(PLAN.dtype))  # [chunk, BLOCK_M]
            updated: tl.tuple = ()
            for half in tl.static_range(len(halves)):
                updated = updated + (matmul.dot(halves[half].projection.weight[chunk], transposed, acc[half], PLAN),)
            acc = updated
    else:
        acc = tiles.fold_channels(_streamed_step, acc, (source, rows, halves, unit_mask), PLAN)
    return acc


@triton.jit
def _load_taps(weights: BothViews, view: tl.tensor, unit: tl.tensor, unit_mask: tl.tensor, ROW: tl.constexpr) -> TapRow:
    taps: tl.tuple = ()
    for column in tl.static_range(3):
        tap = tl.load(tiles.select_view(weights, view) + unit * 9 + (3 * ROW + column), unit_mask, other=0.0)
        taps = taps + (tap.to(tl.float32)[:, None],)
    return TapRow(*taps)


@triton.jit
def load_half(
    source: Source,
    weight_ptr: tl.tensor,
    biases: BothViews,
    depthwise_weights: BothViews,
    depthwise_biases: BothViews,
    view: tl.tensor,
    unit: tl.tensor,
    unit_mask: tl.tensor,
    PLAN: tl.constexpr,
) -> Half:
    projection = _load_projection(source, weight_ptr, biases, view, unit, unit_mask, PLAN)
    stencil: tl.tuple = ()
    if depthwise_weights is not None:
        stencil = Stencil(
            _load_taps(depthwise_weights, view, unit, unit_mask, 0),
            _load_taps(depthwise_weights, view, unit, unit_mask, 1),
            _load_taps(depthwise_weights, view, unit, unit_mask, 2),
            _load_bias(depthwise_biases, view, unit, unit_mask)[:, None],
        )
    return Half(projection, stencil)


@triton.jit
def shift_matrices(BLOCK_M: tl.constexpr, PLAN: tl.constexpr) -> Shifts:
    step = tl.arange(0, BLOCK_M)[:, None] - tl.arange(0, BLOCK_M)[None, :]
    return Shifts(tl.where(step == -1, 1.0, 0.0).to(PLAN.dtype), tl.where(step == 1, 1.0, 0.0).to(PLAN.dtype))


@triton.jit
def _add_taps(acc: tl.tensor, left: tl.tensor, centre: tl.tensor, right: tl.tensor, taps: TapRow) -> tl.tensor:
    return acc + left * taps.left + centre * taps.centre + right * taps.right


@triton.jit
def filter_row(
    hidden: tl.tensor, mask: tl.tensor, pending: tl.tuple, stencil: Stencil, shifts: Shifts, PLAN: tl.constexpr
) -> tl.tuple:
    """Feeds one hidden row to the 3x3 stencil. Gives the finished row above it, and the new `pending`.

    `pending` holds the two unfinished rows: the one level with the last input, and the one below that.
    """
    level, below = pending
    # The stencil pads with zeros, not with the projection's bias.
    centre = tl.where(mask[None, :], hidden, 0.0)
    # Triton has no cheap shift, but a tensor core moves a tile sideways without its leaving the registers.
    left = matmul.dot(centre, shifts.left, None, PLAN)
    right = matmul.dot(centre, shifts.right, None, PLAN)
    above = _add_taps(level, left, centre, right, stencil.bottom)
    new_level = _add_taps(below, left, centre, right, stencil.middle)
    return above, (new_level, _add_taps(stencil.bias, left, centre, right, stencil.top))
