from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_floats, new_map
from stereosr_kernels.ops.pointwise.arguments import Pointwise, projection
from stereosr_kernels.runtime.checks import check_map
from stereosr_kernels.tensors import PerView, accumulation_dtype


class Epipolar(NamedTuple):
    queries: PerView
    values: PerView
    dtype: torch.dtype
    weight: PerView
    bias: PerView
    scale: PerView
    residual: Tensor | None
    for_backward: bool
    """Whether to store the attention's own result too, unrounded, where a projection follows it."""

    @property
    def x(self) -> Tensor:
        return self.queries[0]

    def projection(self, attended: Tensor) -> Pointwise:
        return projection(attended, self.weight, self.bias, self.dtype)._replace(
            scale=self.scale, residual=self.residual
        )

    def stores_attention(self) -> bool:
        return self.for_backward or not self.weight

    def stacked_shape(self) -> tuple[int, ...]:
        return (len(self.queries) * self.x.shape[0], *self.x.shape[1:])

    def check(self) -> None:
        if len(self.queries) != len(self.values) or len(self.queries) not in (1, 2):
            raise ValueError("give queries and values both stacked, or both as a left and a right map")
        check_map("the left query", self.x, self.x)
        check_map("the right query", self.queries[-1], self.x, self.x.shape)
        check_map("the left value", self.values[0], self.x, self.x.shape)
        check_map("the right value", self.values[-1], self.x, self.x.shape)
        if self.stacked_shape()[0] % 2:
            raise ValueError(f"stacked views need an even batch, not {self.x.shape[0]}")
        if self.weight:
            if len(self.queries) != 1:
                raise ValueError("a projection needs stacked views")
            self.projection(self.x).check()
            if self.weight[0].shape[0] != self.x.shape[1]:
                raise ValueError(f"the weight must keep {self.x.shape[1]} channels, not give {self.weight[0].shape[0]}")
        elif self.bias or self.scale or self.residual is not None:
            raise ValueError("a bias, a scale or a residual needs a weight")

    def new_outputs(self) -> list[Tensor]:
        """The projected result if there is a weight, the attention's result if it is needed, and the `lse`."""
        batch, _, height, width = shape = self.stacked_shape()
        outputs = self.projection(self.x).new_outputs() if self.weight else []
        if self.stores_attention():
            outputs.append(new_map(self.x, accumulation_dtype(self.dtype) if self.weight else self.dtype, shape))
        return [*outputs, new_floats(self.x, batch, height, width)]


def bare(queries: PerView, values: PerView, dtype: torch.dtype) -> Epipolar:
    """The attention alone."""
    return Epipolar(queries, values, dtype, [], [], [], None, True)
