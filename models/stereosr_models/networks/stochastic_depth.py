import torch
from torch import Tensor, nn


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
        keep = torch.rand((), device=x.device) >= self.rate
        return torch.lerp(x, result, keep.to(x.dtype) / (1 - self.rate))

    def extra_repr(self) -> str:
        return f"rate={self.rate}"
