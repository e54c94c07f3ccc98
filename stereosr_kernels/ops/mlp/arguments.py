from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.native.memory import new_map
from stereosr_kernels.ops.pointwise.arguments import Pointwise, normalised_projection, projection
from stereosr_kernels.runtime.checks import check_map, check_parameter, check_vector
from stereosr_kernels.tensors import PerView


class NormMlp(NamedTuple):
    x: Tensor
    norm_weight: PerView
    norm_bias: PerView
    eps: float
    weight: PerView
    bias: PerView
    out_weight: PerView
    out_bias: PerView
    residual: Tensor | None
    dtype: torch.dtype

    def expansion(self) -> Pointwise:
        return normalised_projection(self)

    def contraction(self, activated: Tensor) -> Pointwise:
        return projection(activated, self.out_weight, self.out_bias, self.dtype)._replace(residual=self.residual)

    def check(self) -> None:
        self.expansion().check()
        x, views = self.x, len(self.weight)
        shape = x.shape[1], self.weight[0].shape[0]
        if not self.out_weight:
            raise ValueError("the second weight is required")
        check_parameter("the second weight", self.out_weight, x, views, shape, (*shape, 1, 1))
        check_vector("the second bias", self.out_bias, x, views, x.shape[1])
        if self.residual is not None:
            check_map("the residual", self.residual, x, x.shape)

    def new_outputs(self) -> list[Tensor]:
        return [new_map(self.x, self.contraction(self.x).result_dtype())]
