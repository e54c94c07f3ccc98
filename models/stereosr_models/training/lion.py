"""The optimiser of CVHSSR's recipe, from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Lion(torch.optim.Optimizer):
    """With gradient g and momentum m: p -= lr (sign(b1 m + (1 - b1) g) + weight_decay p), then m = b2 m + (1 - b2) g.

    Checkpoints hold m as `exp_avg`, and a resumed run depends on the order in which these terms are rounded.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, (b1, b2) = group["lr"], group["betas"]
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.state[parameter]["exp_avg"] = torch.zeros_like(parameter)
                momentum, gradient = self.state[parameter]["exp_avg"], parameter.grad
                direction = (b1 * momentum).add_(gradient, alpha=1 - b1).sign_()
                parameter.mul_(1 - rate * group["weight_decay"]).sub_(direction, alpha=rate)
                momentum.mul_(b2).add_(gradient, alpha=1 - b2)
