"""A whole training step, as the dry run lists it and a card times it."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def training_step(
    forward: Callable[[], Sequence[Tensor]], parameters: Iterable[Tensor], targets: Sequence[Tensor]
) -> Callable[[], None]:
    """Forward, mean squared error, backward and fused AdamW. It reads nothing on the host, so a graph can hold it."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-5, fused=True, capturable=targets[0].is_cuda)
    # The optimiser makes its state now, so that the first step is like every other.
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()

    def step() -> None:
        optimiser.zero_grad()
        left, right = (F.mse_loss(view.float(), target) for view, target in zip(forward(), targets, strict=True))
        (left + right).backward()
        optimiser.step()

    return step
