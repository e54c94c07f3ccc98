from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.runtime.checks import check_map, check_parameter, check_vector, leading_size
from stereosr_kernels.tensors import PerView

MAX_DILATION = 1 << 15
MAX_KERNEL_SIZE = 255


class Depthwise(NamedTuple):
    x: Tensor
    weight: PerView
    bias: PerView
    dilation: int
    dtype: torch.dtype

    def check(self) -> None:
        x, views = self.x, len(self.weight)
        check_map("the input", x, x)
        leading_size("the weight", self.weight, x)
        size = tuple(self.weight[0].shape[2:])
        if len(size) != 2 or any(side % 2 == 0 or side > MAX_KERNEL_SIZE for side in size):
            raise ValueError(
                f"the weight must be C x 1 x KH x KW with odd sides up to {MAX_KERNEL_SIZE}, "
                f"not {tuple(self.weight[0].shape)}"
            )
        check_parameter("the weight", self.weight, x, views, (x.shape[1], 1, *size))
        check_vector("the bias", self.bias, x, views, x.shape[1])
        if not 1 <= self.dilation <= MAX_DILATION:
            raise ValueError(f"dilation must be from 1 to {MAX_DILATION}, not {self.dilation}")

    def new_outputs(self) -> list[Tensor]:
        return [new_map(self.x, self.dtype)]
