from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels.utils import needs_plain_torch


class _Blend(torch.autograd.Function):
    """`torch.lerp` with a constant weight. torch's own backward pass spends two more launches on `1 - weight`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.lerp(x, result, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (weight,) = ctx.saved_tensors
        return torch.addcmul(grad, grad, weight, value=-1), grad * weight, None


class StochasticDepth(nn.Module):
    """While training, gives `x` with probability `rate`, else `x + (module(x) - x) / (1 - rate)`, for a whole batch.

    The module always runs and the draw stays on the device. So every step has the same graph, and every parameter a
    gradient, as CUDA graphs, torch.compile and DistributedDataParallel need.
    """

    def __init__(self, module: nn.Module, rate: float) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise ValueError(f"stochastic_depth must be at least 0 and under 1, not {rate!r}")
        self.module, self.rate = module, rate

    def forward(self, x: Tensor) -> Tensor:
        result = self.module(x)
        if not self.training or self.rate == 0:
            return result
        # In place, the comparison gives a float, and needs no cast.
        weight = torch.rand((), device=x.device).ge_(self.rate).to(x.dtype) / (1 - self.rate)
        return torch.lerp(x, result, weight) if needs_plain_torch() else _Blend.apply(x, result, weight)

    def extra_repr(self) -> str:
        return f"rate={self.rate}"
