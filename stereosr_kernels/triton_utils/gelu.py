"""The exact GELU, `x * normal_cdf(x)`, and its derivative."""

import triton
import triton.language as tl

_DENSITY_AT_ZERO = tl.constexpr(0.3989422804014327)


@triton.jit
def _gaussian(x: tl.tensor) -> tl.tensor:
    """`exp(-x^2 / 2)`."""
    return tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """To float32's rounding, by Abramowitz and Stegun 26.2.17. It has no branches, unlike `erf`."""
    root = tl.rsqrt(1.0 + 0.2316419 * tl.abs(x))  # Squared, it is a cheaper reciprocal than a division.
    t = root * root
    series = 0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576013 + t * 0.530702714)))
    beyond = _gaussian(x) * t * series  # Their coefficients, times the density at zero.
    return tl.where(x < 0, beyond, 1.0 - beyond)


@triton.jit
def gelu_derivative(x: tl.tensor) -> tl.tensor:
    return normal_cdf(x) + x * (_gaussian(x) * _DENSITY_AT_ZERO)
