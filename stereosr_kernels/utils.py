"""Helpers for writing a network around the modules."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels.backends import on_gpu
from stereosr_kernels.runtime.checks import autocasting, check_choice, check_map
from stereosr_kernels.runtime.routing import needs_plain_torch
from stereosr_kernels.torch_internals import own_parameters

__all__ = [
    "autocasting",
    "check_choice",
    "check_map",
    "first_parameter",
    "needs_plain_torch",
    "on_gpu",
    "unused",
    "without_autocast",
]


def first_parameter(module: nn.Module) -> Any:
    """`next(module.parameters(), None)`, which also works in the replicas that `nn.DataParallel` makes."""
    for layer in module.modules():
        for parameter in own_parameters(layer).values():
            if parameter is not None:
                return parameter
    return None


def unused(module: nn.Module) -> nn.Module:
    """Freezes a layer that released checkpoints hold but nothing reads, lest it stall distributed training."""
    return module.requires_grad_(False)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switches autocast off on the device of `x`."""
    return torch.autocast(x.device.type, enabled=False) if autocasting(x) else contextlib.nullcontext()
