from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.runtime.checks import check_map, check_parameter, check_vector, leading_size
from stereosr_kernels.tensors import PerView, sum_dtype, with_channels


class Conv3x3(NamedTuple):
    x: Tensor
    weight: PerView
    bias: PerView
    groups: int
    residual: Tensor | None
    dtype: torch.dtype

    def check(self) -> None:
        x = self.x
        check_map("the input", x, x)
        inputs, outputs = x.shape[1], leading_size("the weight", self.weight, x)
        if len(self.weight) > 1:
            raise ValueError("both views share a 3x3 convolution: give one weight and one bias, not pairs")
        if self.groups < 1 or inputs % self.groups or outputs % self.groups:
            raise ValueError(f"{inputs} inputs and {outputs} outputs do not divide into {self.groups} groups")
        check_parameter("the weight", self.weight, x, 1, (outputs, inputs // self.groups, 3, 3))
        check_vector("the bias", self.bias, x, 1, outputs)
        if self.residual is not None:
            check_map("the residual", self.residual, x, with_channels(x, outputs))

    def new_outputs(self) -> list[Tensor]:
        return [new_map(self.x, sum_dtype(self.dtype, self.residual), with_channels(self.x, self.weight[0].shape[0]))]
