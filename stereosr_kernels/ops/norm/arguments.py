from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.runtime.checks import FLOATS, check_map, check_vector, leading_size
from stereosr_kernels.tensors import PerView


def check_norm(weight: PerView, bias: PerView, x: Tensor, views: int) -> None:
    if (not weight) != (not bias):
        raise ValueError("a layer norm needs both its weight and its bias")
    check_vector("the norm's weight", weight, x, views, x.shape[1])
    check_vector("the norm's bias", bias, x, views, x.shape[1])


class LayerNorm(NamedTuple):
    x: Tensor
    norm_weight: PerView
    norm_bias: PerView
    eps: float
    dtype: torch.dtype

    def check(self) -> None:
        check_map("the input", self.x, self.x)
        leading_size("the norm's weight", self.norm_weight, self.x)
        check_norm(self.norm_weight, self.norm_bias, self.x, len(self.norm_weight))
        if self.dtype not in FLOATS or (self.dtype == torch.float64) != (self.x.dtype == torch.float64):
            raise TypeError(f"a layer norm cannot turn {self.x.dtype} into {self.dtype}")

    def new_outputs(self) -> list[Tensor]:
        return [new_map(self.x, self.dtype)]
