"""The 1x1 convolution in Triton. Programs that share pixels are neighbours, so their repeated reads hit the cache."""

import triton
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.ops.pointwise.gpu_backward import gain_gradients, weight_gradients
from stereosr_kernels.ops.pointwise.gpu_source import Source, locate, read, read_map, sizes_of, source_of
from stereosr_kernels.runtime.gpu import Pair, ceil_div, kernel, launch, padded, pair, pixel_count, products
from stereosr_kernels.runtime.precision import convolutions_allow_tf32

__all__ = ["gain_gradients", "project", "project_back", "weight_gradients"]


@triton.jit
def _weights(
    weight: tl.tensor, channel: tl.tensor, output: tl.tensor, C: tl.constexpr, D: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    """A channels x outputs tile of a weight that is stored D x C, or C x D on the way back."""
    if BACK:
        tile = tiles.load(weight + channel * D, channel < C, output, D)
    else:
        tile = tl.trans(tiles.load(weight + output * C, output < D, channel, C))
    return tile


@kernel
def _project(
    out: tl.tensor,
    source: Source,
    weights: tl.tuple,
    bias: tl.tuple,
    scale: tl.tuple,
    residual: tl.tensor,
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
    SLABS: tl.constexpr = (D + SLAB - 1) // SLAB
    tile = tl.program_id(0) // SLABS
    output = tl.program_id(0) % SLABS * SLAB + tl.arange(0, SLAB)
    view = tile // view_tiles
    first, live = tiles.pixel_tile(view, tile % view_tiles, view_pixels, PIXELS)
    place = locate(source, view, first, live, (height, width, pooled_height, pooled_width), PLAN)
    weight = tiles.of_view(weights, view)

    total = tl.zeros((PIXELS, SLAB), tl.float32)
    for start in range(0, PLAN.tail_start, PLAN.block):
        channel = start + tl.arange(0, PLAN.block)
        total = tiles.dot(read(source, place, channel, C), _weights(weight, channel, output, C, D, BACK), total, PLAN)
    if PLAN.tail > 0:
        last = PLAN.tail_start + tl.arange(0, PLAN.tail)
        total = tiles.dot(read(source, place, last, C), _weights(weight, last, output, C, D, BACK), total, PLAN)

    if bias is not None:
        total += tiles.load_vector(bias, view, output, D)[None, :]
    if scale is not None:
        total *= tiles.load_vector(scale, view, output, D)[None, :]
    if residual is not None:
        total += read_map(residual, place, output, D).to(tl.float32)
    tiles.store(tiles.pixel_rows(out, first, PIXELS, D), live, output, D, total)


def _run(out: Tensor, source: Source, after: tuple[Pair, Pair, Tensor | None], a: Pointwise, back: bool) -> None:
    plan = products(source.x.shape[1], a.dtype, convolutions_allow_tf32(), resident_bytes=192)
    views, outputs = len(a.weight), out.shape[1]
    slab = padded(outputs) if outputs <= 128 and plan.tensor_cores else min(64, padded(outputs))
    pixels = 128 if plan.tensor_cores and plan.channels % 8 == outputs % 8 == 0 else 64
    view_pixels = pixel_count(out) // views
    view_tiles = ceil_div(view_pixels, pixels)
    launch(
        _project,
        views * view_tiles * ceil_div(outputs, slab),
        out,
        *(source, pair(a.weight), *after),
        *(view_pixels, view_tiles, *sizes_of(a)),
        *(plan, outputs, back, pixels, slab),
        warps=8,
        stages=2,
    )


def project(out: Tensor, a: Pointwise) -> None:
    _run(out, source_of(a), (pair(a.bias), pair(a.scale), a.residual), a, back=False)


def project_back(out: Tensor, grad: Tensor, a: Pointwise) -> None:
    _run(out, Source(grad, channel_gain=pair(a.scale)), (None, None, None), a, back=True)
