"""Gives a swapped block's results the strides of the original's, so that `.view` on them goes on working."""

from typing import Any, NamedTuple

from torch import Tensor

from stereosr_kernels.runtime.layout import arrange


class Layouts(NamedTuple):
    """Whether each result is channels-last, for each layout of the first input. None: the original cannot take it."""

    from_contiguous: tuple[bool, ...] | None
    from_channels_last: tuple[bool, ...] | None

    def after(self, x: Tensor) -> tuple[bool, ...] | None:
        return self.from_channels_last if is_channels_last(x) else self.from_contiguous


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def suggests_channels_last(x: Tensor) -> bool:
    """Whether this operand makes torch's convolution return a channels-last map. Every stride counts."""
    nested = all(x.stride(inner) * x.shape[inner] <= x.stride(outer) for inner, outer in ((1, 3), (3, 2), (2, 0)))
    return nested and x.stride(1) > 0


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def imitate(results: Any, layouts: tuple[bool, ...]) -> Any:
    if isinstance(results, Tensor):
        return arrange(results, layouts[0])
    return type(results)([arrange(x, layout) for x, layout in zip(results, layouts, strict=True)])
