from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.ops.depthwise.arguments import Depthwise
from stereosr_kernels.ops.pointwise.arguments import Pointwise, projection
from stereosr_kernels.tensors import PerView, sum_dtype


class LargeKernel(NamedTuple):
    x: Tensor
    local_weight: PerView
    local_bias: PerView
    dilated_weight: PerView
    dilated_bias: PerView
    weight: PerView
    bias: PerView
    dilation: int
    dtype: torch.dtype

    def local_filter(self) -> Depthwise:
        return Depthwise(self.x, self.local_weight, self.local_bias, 1, self.dtype)

    def dilated_filter(self, local: Tensor) -> Depthwise:
        return Depthwise(local, self.dilated_weight, self.dilated_bias, self.dilation, self.dtype)

    def projection(self, context: Tensor) -> Pointwise:
        return projection(context, self.weight, self.bias, self.dtype)

    def check(self) -> None:
        self.local_filter().check()
        self.dilated_filter(self.x).check()
        self.projection(self.x).check()
        if self.weight[0].shape[0] != self.x.shape[1]:
            raise ValueError(f"the weight must keep {self.x.shape[1]} channels, not give {self.weight[0].shape[0]}")

    def new_outputs(self) -> list[Tensor]:
        """The result, and those of the two filters."""
        return [new_map(self.x, dtype) for dtype in (sum_dtype(self.dtype, self.x), self.dtype, self.dtype)]
