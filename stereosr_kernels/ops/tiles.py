"""Triton routines that the GPU kernels share. A tile is pixels x channels, and `PLAN` is a `Products`.

`rows` is a vector of pointers, each to the first channel of a pixel or the first column of a weight's row, and `live`
masks it. Kernels reach a tile with one 64-bit offset, and stay in 32 bits inside it.
"""

import triton
import triton.language as tl

_DENSITY_AT_ZERO = tl.constexpr(0.3989422804014327)


@triton.jit
def of_view(pair: tl.tuple, view: tl.tensor) -> tl.tensor:
    return tl.where(view == 0, pair[0], pair[1])


@triton.jit
def load_vector(pair: tl.tuple, view: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Values of a per-view parameter in float32, and zero from `COUNT` on."""
    return tl.load(of_view(pair, view) + index, index < COUNT, other=0.0).to(tl.float32)


@triton.jit
def load(rows: tl.tensor, live: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """A tile in its stored dtype, with zeros outside the map."""
    return tl.load(rows[:, None] + channel[None, :], live[:, None] & (channel < CHANNELS)[None, :], other=0.0)


@triton.jit
def store(rows: tl.tensor, live: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, tile: tl.tensor) -> None:
    tl.store(rows[:, None] + channel[None, :], tile, live[:, None] & (channel < CHANNELS)[None, :])


@triton.jit
def pixel_rows(x: tl.tensor, first: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """Pointers to consecutive pixels of a map, from the 64-bit index `first` on."""
    return x + first * CHANNELS + tl.arange(0, PIXELS) * CHANNELS


@triton.jit
def pixel_tile(view: tl.tensor, tile: tl.tensor, view_pixels: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """The first pixel of one of a view's tiles, and which of the tile's pixels belong to that view."""
    start = tl.cast(tile, tl.int64) * PIXELS
    live = tl.arange(0, PIXELS) < tl.minimum(view_pixels - start, PIXELS).to(tl.int32)
    return view.to(tl.int64) * view_pixels + start, live


@triton.jit
def _rounded(tile: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A product's operand. Tensor cores truncate to TF32, which would shrink results, so it gains half a place."""
    tile = tile.to(PLAN.dtype)
    if PLAN.precision == "tf32":
        sign_and_exponent = (tile.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        tile += sign_and_exponent * 2.0**-11
    return tile


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """`total + left @ right` in the plan's precision, summed in float32. `total` may be None."""
    return tl.dot(_rounded(left, PLAN), _rounded(right, PLAN), total, input_precision=PLAN.precision)


@triton.jit
def piece_channels(start: tl.tensor, BLOCK: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    """The channel indices of a block and, if there is one, of the tail after it."""
    pieces: tl.tuple = (start + tl.arange(0, BLOCK),)
    if TAIL > 0:
        pieces = pieces + (start + BLOCK + tl.arange(0, TAIL),)
    return pieces


@triton.jit
def load_resident(rows: tl.tensor, live: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """All channels of some rows as one or two tiles in the plan's dtype, or nothing if the plan streams them."""
    tiles: tl.tuple = ()
    if PLAN.resident:
        channels = piece_channels(0, PLAN.block, PLAN.tail)
        for piece in tl.static_range(len(channels)):
            tiles = tiles + (load(rows, live, channels[piece], PLAN.channels).to(PLAN.dtype),)
    return tiles


@triton.jit
def centred(tile: tl.tensor, mean: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.where((channel < CHANNELS)[None, :], tile.to(tl.float32) - mean[:, None], 0.0)


@triton.jit
def _deviations(
    rows: tl.tensor, live: tl.tensor, mean: tl.tensor, SQUARED: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """The mean over the channels of `x - mean`, or of its square."""
    BLOCK: tl.constexpr = PLAN.block
    sums = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    for start in range(0, PLAN.tail_start, BLOCK):
        channel = start + tl.arange(0, BLOCK)
        block = centred(load(rows, live, channel, PLAN.channels), mean, channel, PLAN.channels)
        sums += block * block if SQUARED else block
    total = tl.sum(sums, 1)
    if PLAN.tail > 0:
        last = PLAN.tail_start + tl.arange(0, PLAN.tail)
        tail = centred(load(rows, live, last, PLAN.channels), mean, last, PLAN.channels)
        total += tl.sum(tail * tail if SQUARED else tail, 1)
    return total * (1.0 / PLAN.channels)


@triton.jit
def statistics(rows: tl.tensor, live: tl.tensor, eps: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Each pixel's mean and inverse deviation. Under a resident plan the compiler merges the repeated loads."""
    mean = _deviations(rows, live, tl.zeros(rows.shape, tl.float32), False, PLAN)
    return mean, tl.where(live, tl.rsqrt(_deviations(rows, live, mean, True, PLAN) + eps), 0.0)


@triton.jit
def standardised(tile: tl.tensor, moments: tl.tuple) -> tl.tensor:
    return (tile.to(tl.float32) - moments[0][:, None]) * moments[1][:, None]


@triton.jit
def affine(tile: tl.tensor, norm: tl.tuple, view: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Applies a norm's (weight, bias), which also zeroes the padded channels."""
    weight = load_vector(norm[0], view, channel, CHANNELS)
    return tile * weight[None, :] + load_vector(norm[1], view, channel, CHANNELS)[None, :]


@triton.jit
def _bell(x: tl.tensor) -> tl.tensor:
    """`exp(-x^2 / 2)`."""
    return tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """`gelu(x) / x` to float32's rounding, by Abramowitz and Stegun 26.2.17. It has no branches, unlike `erf`."""
    root = tl.rsqrt(1.0 + 0.2316419 * tl.abs(x))  # Squared, it is a cheaper reciprocal than a division.
    t = root * root
    series = 0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714)))
    beyond = _bell(x) * t * series  # Their coefficients, times the density at zero.
    return tl.where(x < 0, beyond, 1.0 - beyond)


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return normal_cdf(x) + x * (_bell(x) * _DENSITY_AT_ZERO)
