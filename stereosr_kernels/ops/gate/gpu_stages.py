"""The stages of the GPU norm-gate kernel, on one image row of a strip.

Hidden tiles are channels x pixels. A thread then holds few channels, so the nine taps of each fit in its registers.
The gate's two inputs are its `halves`; with no gate there is one.
"""

import triton
import triton.language as tl

from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.pointwise.gpu_source import Source, locate, read, read_map


@triton.jit
def load_projection(
    source: Source,
    weight: tl.tensor,
    biases: tl.tuple,
    view: tl.tensor,
    hidden: tl.tensor,
    kept: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """One half's weight rows, resident weight tiles and bias. Resident weights absorb the norm's weight and bias."""
    rows = weight + hidden * PLAN.channels
    bias = tl.zeros(hidden.shape, tl.float32)
    if biases is not None:
        bias = tl.load(tiles.of_view(biases, view) + hidden, kept, other=0.0).to(tl.float32)
    resident: tl.tuple = ()
    if PLAN.resident:
        channels = tiles.piece_channels(0, PLAN.block, PLAN.tail)
        for piece in tl.static_range(len(channels)):
            tile = tiles.load(rows, kept, channels[piece], PLAN.channels).to(tl.float32)
            if source.norm is not None:
                norm_bias = tiles.load_vector(source.norm[1], view, channels[piece], PLAN.channels)
                bias += tl.sum(tile * norm_bias[None, :], 1)
                tile *= tiles.load_vector(source.norm[0], view, channels[piece], PLAN.channels)[None, :]
            resident = resident + (tile.to(PLAN.dtype),)
    return rows, resident, bias


@triton.jit
def _add_streamed(
    totals: tl.tuple,
    source: Source,
    place: tl.tuple,
    halves: tl.tuple,
    kept: tl.tensor,
    channel: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    pixels = tl.trans(read(source, place, channel, PLAN.channels).to(PLAN.dtype))
    sums: tl.tuple = ()
    for half in tl.static_range(len(halves)):
        weight = tiles.load(halves[half][0], kept, channel, PLAN.channels)
        sums = sums + (tiles.dot(weight, pixels, totals[half], PLAN),)
    return sums


@triton.jit
def project_row(
    source: Source,
    view: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    halves: tl.tuple,
    kept: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """`conv1x1(norm(x))` for each of the `halves` from `load_projection`."""
    place = locate(source, view, first, live, (), PLAN)
    totals: tl.tuple = ()
    for half in tl.static_range(len(halves)):
        totals = totals + (tl.broadcast_to(halves[half][2][:, None], (kept.shape[0], live.shape[0])),)
    if PLAN.resident:
        channels = tiles.piece_channels(0, PLAN.block, PLAN.tail)
        for piece in tl.static_range(len(channels)):
            tile = read_map(source.x, place, channels[piece], PLAN.channels)
            if source.norm is not None:
                tile = tiles.centred(tile, place[3][0], channels[piece], PLAN.channels) * place[3][1][:, None]
            pixels = tl.trans(tile.to(PLAN.dtype))
            sums: tl.tuple = ()
            for half in tl.static_range(len(halves)):
                sums = sums + (tiles.dot(halves[half][1][piece], pixels, totals[half], PLAN),)
            totals = sums
    else:
        for start in range(0, PLAN.tail_start, PLAN.block):
            totals = _add_streamed(totals, source, place, halves, kept, start + tl.arange(0, PLAN.block), PLAN)
        if PLAN.tail > 0:
            last = PLAN.tail_start + tl.arange(0, PLAN.tail)
            totals = _add_streamed(totals, source, place, halves, kept, last, PLAN)
    return totals


@triton.jit
def load_stencil(weights: tl.tuple, biases: tl.tuple, view: tl.tensor, hidden: tl.tensor, kept: tl.tensor) -> tl.tuple:
    """One half's nine taps and then its depthwise bias, as columns."""
    columns: tl.tuple = ()
    for tap in tl.static_range(9):
        taps = tl.load(tiles.of_view(weights, view) + hidden * 9 + tap, kept, other=0.0)
        columns = columns + (taps.to(tl.float32)[:, None],)
    bias = tl.zeros(hidden.shape, tl.float32)
    if biases is not None:
        bias = tl.load(tiles.of_view(biases, view) + hidden, kept, other=0.0).to(tl.float32)
    return columns + (bias[:, None],)


@triton.jit
def shift_matrices(PIXELS: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    """Multiplying a tile by these gives each pixel its left and its right neighbour."""
    step = tl.arange(0, PIXELS)[:, None] - tl.arange(0, PIXELS)[None, :]
    return tl.where(step == -1, 1.0, 0.0).to(PLAN.dtype), tl.where(step == 1, 1.0, 0.0).to(PLAN.dtype)


@triton.jit
def convolve_row(
    row: tl.tensor, live: tl.tensor, pending: tl.tuple, taps: tl.tuple, shifts: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """Feeds one hidden row to the 3x3 stencil. Gives the finished row above it, and the two rows still `pending`."""
    # The stencil pads with zeros, not with the projection's bias.
    centre = tl.where(live[None, :], row, 0.0)
    # Triton has no cheap shift, but a tensor core moves a tile sideways without its leaving the registers.
    left = tiles.dot(centre, shifts[0], None, PLAN)
    right = tiles.dot(centre, shifts[1], None, PLAN)
    above = pending[0] + left * taps[6] + centre * taps[7] + right * taps[8]
    level = pending[1] + left * taps[3] + centre * taps[4] + right * taps[5]
    below = taps[9] + left * taps[0] + centre * taps[1] + right * taps[2]
    return above, (level, below)
