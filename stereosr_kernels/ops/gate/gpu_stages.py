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


class PendingRows(NamedTuple):
    """The stencil's unfinished results, in the newest input's row and in the one below it."""

    level: tl.tensor
    below: tl.tensor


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
def load_projection(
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
    source, rows, projections, unit_mask = operands
    x = tl.trans(load_source(source, rows, channel, PLAN.channels).to(PLAN.dtype))  # [chunk, BLOCK_M]
    updated: tl.tuple = ()
    for half in tl.static_range(len(projections)):
        weight = tiles.load(projections[half].weight_ptrs, unit_mask, channel, PLAN.channels)
        updated = updated + (matmul.dot(weight, x, acc[half], PLAN),)
    return updated


@triton.jit
def project_row(
    source: Source, pixels: Pixels, projections: tl.tuple, unit_mask: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """`conv1x1(norm(x))` for each half."""
    rows = source_rows(source, pixels, None, PLAN)
    acc: tl.tuple = ()
    for half in tl.static_range(len(projections)):
        acc = acc + (tl.broadcast_to(projections[half].bias[:, None], (unit_mask.shape[0], pixels.mask.shape[0])),)
    if PLAN.resident:
        channels = tiles.chunk_channels(0, PLAN.block, PLAN.tail)
        for chunk in tl.static_range(len(channels)):
            x = tiles.load_pixels(source.x, pixels, channels[chunk], PLAN.channels)
            if source.norm is not None:
                x = layer_norm.centre(x, rows.stats.mean, channels[chunk], PLAN.channels) * rows.stats.rstd[:, None]
            transposed = tl.trans(x.to(PLAN.dtype))  # [chunk, BLOCK_M]
            updated: tl.tuple = ()
            for half in tl.static_range(len(projections)):
                updated = updated + (matmul.dot(projections[half].weight[chunk], transposed, acc[half], PLAN),)
            acc = updated
    else:
        acc = tiles.fold_channels(_streamed_step, acc, (source, rows, projections, unit_mask), PLAN)
    return acc


@triton.jit
def load_stencil(
    weights: BothViews, biases: BothViews, view: tl.tensor, unit: tl.tensor, unit_mask: tl.tensor
) -> Stencil:
    rows: tl.tuple = ()
    for row in tl.static_range(3):
        taps: tl.tuple = ()
        for column in tl.static_range(3):
            tap = tl.load(tiles.select_view(weights, view) + unit * 9 + (3 * row + column), unit_mask, other=0.0)
            taps = taps + (tap.to(tl.float32)[:, None],)
        rows = rows + (TapRow(*taps),)
    top, middle, bottom = rows
    return Stencil(top, middle, bottom, _load_bias(biases, view, unit, unit_mask)[:, None])


@triton.jit
def shift_matrices(BLOCK_M: tl.constexpr, PLAN: tl.constexpr) -> Shifts:
    step = tl.arange(0, BLOCK_M)[:, None] - tl.arange(0, BLOCK_M)[None, :]
    return Shifts(tl.where(step == -1, 1.0, 0.0).to(PLAN.dtype), tl.where(step == 1, 1.0, 0.0).to(PLAN.dtype))


@triton.jit
def _add_taps(acc: tl.tensor, left: tl.tensor, centre: tl.tensor, right: tl.tensor, taps: TapRow) -> tl.tensor:
    return acc + left * taps.left + centre * taps.centre + right * taps.right


@triton.jit
def filter_row(
    hidden: tl.tensor, mask: tl.tensor, pending: PendingRows, stencil: Stencil, shifts: Shifts, PLAN: tl.constexpr
) -> tl.tuple:
    """Feeds one hidden row to the 3x3 stencil. Gives the finished row above it, and the rows still pending."""
    # The stencil pads with zeros, not with the projection's bias.
    centre = tl.where(mask[None, :], hidden, 0.0)
    # Triton has no cheap shift, but a tensor core moves a tile sideways without its leaving the registers.
    left = matmul.dot(centre, shifts.left, None, PLAN)
    right = matmul.dot(centre, shifts.right, None, PLAN)
    above = _add_taps(pending.level, left, centre, right, stencil.bottom)
    level = _add_taps(pending.below, left, centre, right, stencil.middle)
    return above, PendingRows(level, _add_taps(stencil.bias, left, centre, right, stencil.top))
