"""The gradients of a 1x1 convolution's weights and gains in Triton."""

from collections.abc import Collection

import torch
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import partial_sums, tiles
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.ops.pointwise.gpu_source import Source, locate, read, read_gain, read_map, sizes_of, source_of
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.gpu import compute_capability, kernel, launch, pair
from stereosr_kernels.runtime.precision import layer_allows_tf32
from stereosr_kernels.runtime.tensors import new_floats, new_map, pixel_count
from stereosr_kernels.runtime.tiling import ceil_div, padded, products, tiles_per_program, view_tiling

# Below this many pixels a program's partial sums would outweigh what it reads.
_LEAST_PART = 256


@kernel
def _weight_gradients(
    partial: tl.tensor,
    grad: tl.tensor,
    source: Source,
    view_pixels: tl.int64,
    parts: tl.int32,
    part_tiles: tl.int32,
    height: tl.int32,
    width: tl.int32,
    pooled_height: tl.int32,
    pooled_width: tl.int32,
    PLAN: tl.constexpr,
    D: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    ACROSS: tl.constexpr = (C + INPUTS - 1) // INPUTS
    SLABS: tl.constexpr = (D + OUTPUTS - 1) // OUTPUTS * ACROSS
    part, slab = tl.program_id(0) // SLABS, tl.program_id(0) % SLABS
    view = part // parts
    output = slab // ACROSS * OUTPUTS + tl.arange(0, OUTPUTS)
    channel = slab % ACROSS * INPUTS + tl.arange(0, INPUTS)

    total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    sums = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for step in range(part_tiles):
        first, live = tiles.pixel_tile(view, part % parts * part_tiles + step, view_pixels, PIXELS)
        place = locate(source, view, first, live, (height, width, pooled_height, pooled_width), PLAN)
        incoming = read_map(grad, place, output, D)
        total = tiles.dot(tl.trans(incoming.to(PLAN.dtype)), read(source, place, channel, C), total, PLAN)
        sums += incoming.to(tl.float32)

    own = partial + part.to(tl.int64) * (D * C + D)
    tiles.store(own + output * C, output < D, channel, C, total)
    tl.store(own + D * C + output, tl.sum(sums, 0), (output < D) & (slab % ACROSS == 0))


@kernel
def _finish_scaled(
    weight_grad: tl.tensor,
    bias_grad: tl.tensor | None,
    scale_grad: tl.tensor,
    partial: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple | None,
    scales: tl.tuple,
    parts: tl.int32,
    C: tl.constexpr,
    D: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """One program for each view and output, since the scale's gradient sums over a whole row of the weight's."""
    SIZE: tl.constexpr = D * C + D
    row = tl.program_id(0).to(tl.int64)
    view, output = row // D, row % D
    first = partial + view * parts * SIZE
    scale = tl.load(tiles.of_view(scales, view) + output).to(tl.float32)
    along = tl.zeros((INPUTS,), tl.float32)
    for start in range(0, C, INPUTS):
        channel = start + tl.arange(0, INPUTS)
        total = partial_sums.column_sums(first + output * C, parts, channel, C, SIZE, 64)
        tl.store(weight_grad + row * C + channel, total * scale, channel < C)
        along += total * tl.load(tiles.of_view(weights, view) + output * C + channel, channel < C, other=0.0)
    scale_total = tl.sum(along, 0)
    if biases is not None:
        bias_total = tl.sum(partial_sums.column_sums(first + D * C + output, parts, tl.arange(0, 1), 1, SIZE, 256), 0)
        tl.store(bias_grad + row, bias_total * scale)
        scale_total += bias_total * tl.load(tiles.of_view(biases, view) + output)
    tl.store(scale_grad + row, scale_total)


@kernel
def _gain_gradients(
    x_grad: tl.tensor,
    gain_grad: tl.tensor,
    f_grad: tl.tensor,
    source: Source,
    pixels: tl.int64,
    height: tl.int32,
    width: tl.int32,
    pooled_height: tl.int32,
    pooled_width: tl.int32,
    PLAN: tl.constexpr,
    PIXELS: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    SLABS: tl.constexpr = (C + SLAB - 1) // SLAB
    channel = tl.program_id(0) % SLABS * SLAB + tl.arange(0, SLAB)
    view = tl.full((), 0, tl.int32)
    first, live = tiles.pixel_tile(view, tl.program_id(0) // SLABS, pixels, PIXELS)
    place = locate(source, view, first, live, (height, width, pooled_height, pooled_width), PLAN)
    incoming = read_map(f_grad, place, channel, C).to(tl.float32)
    x, gain = read_map(source.x, place, channel, C).to(tl.float32), read_gain(source, place, channel, C)
    tiles.store(tiles.pixel_rows(x_grad, first, PIXELS, C), live, channel, C, incoming * gain)
    tiles.store(tiles.pixel_rows(gain_grad, first, PIXELS, C), live, channel, C, incoming * x)


def weight_gradients(grad: Tensor, a: Pointwise, wanted: Collection[str]) -> Gradients:
    views, outputs, inputs = len(a.weight), grad.shape[1], a.x.shape[1]
    plan = products(inputs, a.dtype, layer_allows_tf32(a.weight[0]))
    pixels = 32 if plan.tensor_cores else 16
    slab = min(128 if plan.tensor_cores else 64, padded(outputs)), min(64, padded(inputs))
    slabs = ceil_div(outputs, slab[0]) * ceil_div(inputs, slab[1])
    view_pixels, view_tiles = view_tiling(grad, views, pixels)
    part_tiles = tiles_per_program(view_tiles, views * slabs, least=_LEAST_PART // pixels)
    parts = ceil_div(view_tiles, part_tiles)
    partial = new_floats(grad, views, parts, outputs * inputs + outputs)
    # For the forms that ptxas would squeeze until they spill.
    registers = (128 if plan.tensor_cores else 255) if a.pooled_gain is not None else 255 if inputs % 4 else None
    # The gradient feeds both a matmul and the bias's sum. Where matmuls are asynchronous, Triton pipelines such a loop
    # with one buffer too few, and overwrites an operand in flight (triton-lang/triton 6691).
    asynchronous = 90 <= compute_capability(grad) < 120
    launch(
        _weight_gradients,
        views * parts * slabs,
        partial,
        *(grad, source_of(a)),
        *(view_pixels, parts, part_tiles, *sizes_of(a)),
        *(plan, outputs, pixels, *slab),
        warps=8,
        stages=1 if asynchronous else 3 if a.dtype != torch.float32 else 2,
        registers=registers,
    )
    if a.scale:
        return _scaled_gradients(partial, a)
    weight_grad, bias_grad = partial_sums.finish(partial, outputs, inputs)
    return {"weight": weight_grad, "bias": bias_grad}


def _scaled_gradients(partial: Tensor, a: Pointwise) -> Gradients:
    (views, parts, _), (outputs, inputs) = partial.shape, a.weight[0].shape[:2]
    parameters = {"weight": a.weight, "bias": a.bias, "scale": a.scale}
    # In each parameter's own dtype, since a cast would be another launch.
    gradients = {
        name: new_map(partial, parameter[0].dtype, (views, parameter[0].numel()), torch.contiguous_format)
        for name, parameter in parameters.items()
        if parameter
    }
    launch(
        _finish_scaled,
        views * outputs,
        gradients["weight"],
        *(gradients.get("bias"), gradients["scale"], partial, *map(pair, parameters.values())),
        *(parts, inputs, outputs, min(128, padded(inputs))),
        warps=8,
    )
    return gradients


def gain_gradients(x_grad: Tensor, gain_grad: Tensor, f_grad: Tensor, a: Pointwise) -> None:
    channels, count = a.x.shape[1], pixel_count(a.x)
    slab = min(64, padded(channels))
    pixels = 2048 // slab
    launch(
        _gain_gradients,
        ceil_div(count, pixels) * ceil_div(channels, slab),
        x_grad,
        *(gain_grad, f_grad, source_of(a)),
        *(count, *sizes_of(a)),
        *(products(channels, a.dtype, False), pixels, slab),
    )
