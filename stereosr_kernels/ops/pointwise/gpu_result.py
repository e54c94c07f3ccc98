"""How the GPU kernels multiply pixels by a 1x1 convolution's weight, and write the result."""

import triton
import triton.language as tl

from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.pointwise.gpu_source import read_map


@triton.jit
def weight_tile(
    weight: tl.tensor, channel: tl.tensor, output: tl.tensor, C: tl.constexpr, D: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    """A channels x outputs tile of a weight that is stored D x C, or C x D on the way back."""
    if BACK:
        tile = tiles.load(weight + channel * D, channel < C, output, D)
    else:
        tile = tl.trans(tiles.load(weight + output * C, output < D, channel, C))
    return tile


@triton.jit
def write(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tuple,
    scale: tl.tuple,
    residual: tl.tensor,
    place: tl.tuple,
    output: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Stores a slab of `residual + scale * (total + bias)`."""
    view, first, live = place[0], place[1], place[2]
    if bias is not None:
        total += tiles.load_vector(bias, view, output, D)[None, :]
    if scale is not None:
        total *= tiles.load_vector(scale, view, output, D)[None, :]
    if residual is not None:
        total += read_map(residual, place, output, D).to(tl.float32)
    tiles.store(tiles.pixel_rows(out, first, live.shape[0], D), live, output, D, total)


@triton.jit
def resident_product(
    pieces: tl.tuple, weight: tl.tensor, output: tl.tensor, PLAN: tl.constexpr, D: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    """Some outputs of pixels that are on chip, in the plan's block and tail."""
    channels = tiles.piece_channels(0, PLAN.block, PLAN.tail)
    total = tl.zeros((pieces[0].shape[0], output.shape[0]), tl.float32)
    for index in tl.static_range(len(channels)):
        total = tiles.dot(
            pieces[index], weight_tile(weight, channels[index], output, PLAN.channels, D, BACK), total, PLAN
        )
    return total


@triton.jit
def project_resident(
    out: tl.tensor,
    pieces: tl.tuple,
    weight: tl.tensor,
    bias: tl.tuple,
    scale: tl.tuple,
    residual: tl.tensor,
    place: tl.tuple,
    PLAN: tl.constexpr,
    D: tl.constexpr,
    BACK: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """Writes every slab of outputs, for pixels that are on chip."""
    for start in range(0, D, SLAB):
        output = start + tl.arange(0, SLAB)
        write(out, resident_product(pieces, weight, output, PLAN, D, BACK), bias, scale, residual, place, output, D)
