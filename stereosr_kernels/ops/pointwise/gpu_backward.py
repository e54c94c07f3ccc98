"""The gradients of a 1x1 convolution's weights and gains in Triton. It has C inputs and D outputs."""

from collections.abc import Collection

import torch
import triton.language as tl
from torch import Tensor

from stereosr_kernels.native.memory import new_floats, new_map
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.ops.pointwise.gpu_config import (
    gain_gradient_config,
    scale_gradient_config,
    weight_gradient_config,
)
from stereosr_kernels.ops.pointwise.gpu_source import (
    Sizes,
    Source,
    load_gain,
    load_source,
    sizes_of,
    source_of,
    source_rows,
)
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.tensors import pixel_count
from stereosr_kernels.triton_utils import matmul, partial_sums, tiles
from stereosr_kernels.triton_utils.launch import BothViews, both_views, kernel, launch
from stereosr_kernels.triton_utils.tiling import cdiv, tiles_per_program, view_tiling

# Below this many pixels a program's partial sums would outweigh what it reads.
_LEAST_PART = 256


@kernel
def pointwise_conv2d_bwd_weight_kernel(
    partial_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Sums one block of `grad_out^T f(x)`, and of `grad_out`, over a run of tiles: a split-K matmul."""
    C: tl.constexpr = PLAN.channels
    ACROSS: tl.constexpr = (C + BLOCK_D - 1) // BLOCK_D
    BLOCKS: tl.constexpr = (D + BLOCK_N - 1) // BLOCK_N * ACROSS
    part, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    view = part // parts
    output = block // ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    channel = block % ACROSS * BLOCK_D + tl.arange(0, BLOCK_D)

    weight_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    bias_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(part_tiles):
        pixels = tiles.pixels_of_tile(view, part % parts * part_tiles + step, view_pixels, BLOCK_M)
        rows = source_rows(source, pixels, Sizes(height, width, pooled_height, pooled_width), PLAN)
        grad_out = tiles.load_pixels(grad_out_ptr, pixels, output, D)  # [BLOCK_M, BLOCK_N]
        transposed = tl.trans(grad_out.to(PLAN.dtype))
        weight_acc = matmul.dot(transposed, load_source(source, rows, channel, C), weight_acc, PLAN)
        bias_acc += grad_out.to(tl.float32)

    part_ptr = partial_ptr + part.to(tl.int64) * (D * C + D)
    tiles.store(part_ptr + output * C, output < D, channel, C, weight_acc)
    tl.store(part_ptr + D * C + output, tl.sum(bias_acc, 0), (output < D) & (block % ACROSS == 0))


@kernel
def pointwise_conv2d_bwd_scale_kernel(
    weight_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,
    scale_grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    weights: BothViews,
    biases: BothViews,
    scales: BothViews,
    parts: tl.int32,
    C: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    BIAS_PARTS: tl.constexpr,
) -> None:
    """Reduces the partial sums of a scaled layer. A program takes one output, whose whole row the scale needs."""
    SIZE: tl.constexpr = D * C + D
    row = tl.program_id(0).to(tl.int64)
    view, output = row // D, row % D
    view_ptr = partial_ptr + view * parts * SIZE
    scale = tl.load(tiles.select_view(scales, view) + output).to(tl.float32)
    scale_acc = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, C, BLOCK_D):
        channel = start + tl.arange(0, BLOCK_D)
        sums = partial_sums.column_sums(view_ptr + output * C, parts, channel, C, SIZE, WEIGHT_PARTS)  # [BLOCK_D]
        tl.store(weight_grad_ptr + row * C + channel, sums * scale, channel < C)
        scale_acc += sums * tl.load(tiles.select_view(weights, view) + output * C + channel, channel < C, other=0.0)
    scale_grad = tl.sum(scale_acc, 0)
    if biases is not None:
        bias_ptr = view_ptr + D * C + output
        bias_sum = tl.sum(partial_sums.column_sums(bias_ptr, parts, tl.arange(0, 1), 1, SIZE, BIAS_PARTS), 0)
        tl.store(bias_grad_ptr + row, bias_sum * scale)
        scale_grad += bias_sum * tl.load(tiles.select_view(biases, view) + output)
    tl.store(scale_grad_ptr + row, scale_grad)


@kernel
def pointwise_conv2d_bwd_gain_kernel(
    x_grad_ptr: tl.tensor,
    gain_grad_ptr: tl.tensor,
    f_grad_ptr: tl.tensor,
    source: Source,
    pixel_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    pooled_height: tl.int32,
    pooled_width: tl.int32,
    PLAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The two gradients of `f = x * gain`. Without `x_grad_ptr`, the gain is not read."""
    C: tl.constexpr = PLAN.channels
    BLOCKS: tl.constexpr = (C + BLOCK_D - 1) // BLOCK_D
    channel = tl.program_id(0) % BLOCKS * BLOCK_D + tl.arange(0, BLOCK_D)
    pixels = tiles.pixels_of_tile(tl.full((), 0, tl.int32), tl.program_id(0) // BLOCKS, pixel_count, BLOCK_M)
    rows = source_rows(source, pixels, Sizes(height, width, pooled_height, pooled_width), PLAN)
    f_grad = tiles.load_pixels(f_grad_ptr, pixels, channel, C).to(tl.float32)  # [BLOCK_M, BLOCK_D]
    x = tiles.load_pixels(source.x, pixels, channel, C).to(tl.float32)
    if x_grad_ptr is not None:
        gain = load_gain(source, rows, channel, C)
        tiles.store(tiles.pixel_ptrs(x_grad_ptr, pixels.first, BLOCK_M, C), pixels.mask, channel, C, f_grad * gain)
    tiles.store(tiles.pixel_ptrs(gain_grad_ptr, pixels.first, BLOCK_M, C), pixels.mask, channel, C, f_grad * x)


def weight_gradients(grad_out: Tensor, a: Pointwise, wanted: Collection[str]) -> Gradients:
    views, outputs, inputs, config = len(a.weight), grad_out.shape[1], a.x.shape[1], weight_gradient_config(a)
    block_m, block_n, block_d = (config.constexprs[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_D"))
    blocks = cdiv(outputs, block_n) * cdiv(inputs, block_d)
    view_pixels, view_tiles = view_tiling(grad_out, views, block_m)
    part_tiles = tiles_per_program(view_tiles, views * blocks, least=_LEAST_PART // block_m)
    parts = cdiv(view_tiles, part_tiles)
    partial = new_floats(grad_out, views, parts, outputs * inputs + outputs)
    launch(
        pointwise_conv2d_bwd_weight_kernel,
        views * parts * blocks,
        config,
        partial_ptr=partial,
        grad_out_ptr=grad_out,
        source=source_of(a),
        view_pixels=view_pixels,
        parts=parts,
        part_tiles=part_tiles,
        **sizes_of(a),
        D=outputs,
    )
    if a.scale:
        return _scaled_gradients(partial, a)
    weight_grad, bias_grad = partial_sums.reduce(partial, outputs, inputs)
    return {"weight": weight_grad, "bias": bias_grad}


def _scaled_gradients(partial: Tensor, a: Pointwise) -> Gradients:
    (views, parts, _), (outputs, inputs) = partial.shape, a.weight[0].shape[:2]
    # In each parameter's own dtype, since a cast would be another launch.
    gradients = {
        name: new_map(partial, parameter[0].dtype, (views, parameter[0].numel()), torch.contiguous_format)
        for name, parameter in {"weight": a.weight, "bias": a.bias, "scale": a.scale}.items()
        if parameter
    }
    launch(
        pointwise_conv2d_bwd_scale_kernel,
        views * outputs,
        scale_gradient_config(a),
        weight_grad_ptr=gradients["weight"],
        bias_grad_ptr=gradients.get("bias"),
        scale_grad_ptr=gradients["scale"],
        partial_ptr=partial,
        weights=both_views(a.weight),
        biases=both_views(a.bias),
        scales=both_views(a.scale),
        parts=parts,
        C=inputs,
        D=outputs,
    )
    return gradients


def gain_gradients(x_grad: Tensor | None, gain_grad: Tensor, f_grad: Tensor, a: Pointwise) -> None:
    count, config = pixel_count(a.x), gain_gradient_config(a)
    launch(
        pointwise_conv2d_bwd_gain_kernel,
        cdiv(count, config.constexprs["BLOCK_M"]) * cdiv(a.x.shape[1], config.constexprs["BLOCK_D"]),
        config,
        gain_grad_ptr=gain_grad,
        x_grad_ptr=x_grad,
        f_grad_ptr=f_grad,
        source=source_of(a),
        pixel_count=count,
        **sizes_of(a),
    )
