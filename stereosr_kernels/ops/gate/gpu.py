"""The norm-gate fusion as one Triton kernel.

A program takes a slab of the result's channels and marches down a band of rows in a strip of columns. It projects each
row once, and keeps the stencil's two unfinished rows in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import pointwise, tiles
from stereosr_kernels.ops.gate.arguments import NormGate
from stereosr_kernels.ops.gate.gpu_stages import (
    convolve_row,
    load_projection,
    load_stencil,
    project_row,
    shift_matrices,
)
from stereosr_kernels.ops.pointwise.gpu_source import Source, source_of
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.precision import layer_allows_tf32
from stereosr_kernels.runtime.tiling import BUSY_PROGRAMS, ceil_div, padded, products

# Short bands repeat more halo rows and weight loads; tall ones leave multiprocessors idle.
_SHORTEST_BAND, _TALLEST_BAND = 6, 36


@triton.jit
def _write_row(
    out: tl.tensor,
    grad: tl.tensor,
    inputs: tl.tuple,
    first: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    D: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """Stores the gate's result, D wide, or given that result's `grad` the gradient of its `inputs`."""
    PIXELS: tl.constexpr = live.shape[0]
    value = inputs[0]
    if GATE == "gelu":
        value *= tiles.normal_cdf(value)
    if grad is None:
        if GATE != "none":
            value *= inputs[1]
        tiles.store(tiles.pixel_rows(out, first, PIXELS, D), live, channel, D, tl.trans(value))
    else:
        incoming = tl.trans(tiles.load(tiles.pixel_rows(grad, first, PIXELS, D), live, channel, D)).to(tl.float32)
        slope = inputs[1]
        if GATE == "gelu":
            slope *= tiles.gelu_slope(inputs[0])
        rows = tiles.pixel_rows(out, first, PIXELS, 2 * D)
        tiles.store(rows, live, channel, D, tl.trans(incoming * slope))
        tiles.store(rows + D, live, channel, D, tl.trans(incoming * value))


@kernel
def _norm_gate(
    out: tl.tensor,
    grad: tl.tensor,
    source: Source,
    weights: tl.tuple,
    biases: tl.tuple,
    taps: tl.tuple,
    tap_biases: tl.tuple,
    view_images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    band_rows: tl.int32,
    PLAN: tl.constexpr,
    D: tl.constexpr,
    GATE: tl.constexpr,
    PIXELS: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if GATE == "none" else 2
    HALO: tl.constexpr = 0 if taps is None else 1
    SLABS: tl.constexpr = (D + SLAB - 1) // SLAB
    strips, bands = tl.cdiv(width, PIXELS - 2 * HALO), tl.cdiv(height, band_rows)
    patch = tl.program_id(0) // SLABS
    left = patch % strips * (PIXELS - 2 * HALO) - HALO
    top = patch // strips % bands * band_rows
    image = patch // strips // bands
    view = image // view_images
    channel = tl.program_id(0) % SLABS * SLAB + tl.arange(0, SLAB)
    kept = channel < D
    lane = tl.arange(0, PIXELS)
    inside = (left + lane >= 0) & (left + lane < width)
    owned = inside & (lane >= HALO) & (lane < PIXELS - HALO)

    weight = tiles.of_view(weights, view)
    halves: tl.tuple = ()
    stencils: tl.tuple = ()
    pending: tl.tuple = ()
    for half in tl.static_range(HALVES):
        halves = halves + (load_projection(source, weight, biases, view, half * D + channel, kept, PLAN),)
        if HALO:
            stencils = stencils + (load_stencil(taps, tap_biases, view, half * D + channel, kept),)
            pending = pending + ((tl.zeros((SLAB, PIXELS), tl.float32), tl.zeros((SLAB, PIXELS), tl.float32)),)
    shifts = shift_matrices(PIXELS, PLAN)

    for row in tl.range(top - HALO, tl.minimum(top + band_rows, height) + HALO, num_stages=STAGES):
        first = (image.to(tl.int64) * height + row) * width + left
        live = inside & (row >= 0) & (row < height)
        inputs = project_row(source, view, first, live, halves, kept, PLAN)
        if HALO:
            finished: tl.tuple = ()
            unfinished: tl.tuple = ()
            for index in tl.static_range(HALVES):
                above, rest = convolve_row(inputs[index], live, pending[index], stencils[index], shifts, PLAN)
                finished, unfinished = finished + (above,), unfinished + (rest,)
            inputs, pending = finished, unfinished
        _write_row(out, grad, inputs, first - HALO * width, owned & (row - HALO >= top), channel, D, GATE)


def _run(out: Tensor, grad: Tensor | None, a: NormGate) -> None:
    images, channels, height, width = a.x.shape
    plan = products(channels, a.dtype, layer_allows_tf32(a.weight[0]), streamed_bytes=64)
    outputs = (out if grad is None else grad).shape[1]
    slab = min(64, padded(outputs))
    two_stencils = a.gate != "none" and a.depthwise_weight
    pixels = 32 if plan.resident and not two_stencils else 16
    columns = images * ceil_div(width, pixels - 2 * bool(a.depthwise_weight)) * ceil_div(outputs, slab)
    band_rows = min(max(columns * height // BUSY_PROGRAMS, _SHORTEST_BAND), _TALLEST_BAND)
    bands = ceil_div(height, band_rows)
    parameters = a.weight, a.bias, a.depthwise_weight, a.depthwise_bias
    launch(
        _norm_gate,
        columns * bands,
        out,
        *(grad, source_of(a.projection()), *map(pair, parameters)),
        *(images // len(a.weight), height, width, ceil_div(height, bands)),
        *(plan, outputs, a.gate, pixels, slab, 3 if plan.resident else 1),
        warps=4 if plan.tensor_cores else 8,
    )


def norm_gate(out: Tensor, a: NormGate) -> None:
    _run(out, None, a)


def gate_gradient(hidden_grad: Tensor, projected: Tensor | None, grad: Tensor, a: NormGate) -> None:
    _run(hidden_grad, grad, a)
    if projected is not None:
        pointwise.forward(a.projection(), [projected])
