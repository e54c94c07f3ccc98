"""What can be told about a block without running it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels.fusion.pattern import Pattern
from stereosr_kernels.torch_internals import (
    DROPOUT,
    MODULE_ATTRIBUTES,
    has_hooks,
    named_children,
    own_buffers,
    own_parameters,
)

_MODULE_INTERNALS = MODULE_ATTRIBUTES | {"_swap"}


def bypassed(module: nn.Module, delegates: Sequence[nn.Module]) -> list[nn.Module]:
    """The descendants whose own `forward` no longer runs once the module is swapped."""
    found = []
    for child in named_children(module).values():
        if child is not None and not (delegates and any(child is delegate for delegate in delegates)):
            found.append(child)
            if named_children(child):
                found += bypassed(child, delegates)
    return found


def hindrance(layer: nn.Module) -> str | None:
    """Why a layer cannot be bypassed. Users may change these at any time, so every call looks again."""
    if has_hooks(layer):
        return "hooks on an inner layer"
    if "forward" in layer.__dict__:
        return "a patched forward"
    if isinstance(layer, DROPOUT) and layer.p > 0:
        return "dropout"
    return None


def obstacle(module: nn.Module, pattern: Pattern) -> str | None:
    if "forward" in vars(module):
        return "a patched forward"
    if any(type(p) is not nn.Parameter for p in module.parameters()):
        return "lazy, sharded or quantised parameters"
    reasons = (hindrance(layer) for layer in bypassed(module, pattern.delegates(module)))
    return next(filter(None, reasons), None) or pattern.obstacle(module)


def kind(module: nn.Module, pattern: Pattern) -> Hashable:
    """Equal for blocks that differ in nothing but the values of their parameters, so that one check serves them all."""
    own = {module, *bypassed(module, pattern.delegates(module))}

    def describe(layer: nn.Module) -> tuple[type, Hashable]:
        settings = {name: value for name, value in vars(layer).items() if name not in _MODULE_INTERNALS}
        if layer not in own:
            # Each layer has its own rate of stochastic depth, which its own code goes on applying.
            settings = {name: bool(value) if isinstance(value, float) else value for name, value in settings.items()}
        shapes = [(name, None if p is None else tuple(p.shape)) for name, p in own_parameters(layer).items()]
        return type(layer), _fingerprint([*settings.items(), *own_buffers(layer).items(), *shapes])

    return tuple((path, describe(layer)) for path, layer in module.named_modules())


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, (list, tuple)):
        return tuple(map(_fingerprint, value))
    if isinstance(value, Tensor) and not value.is_meta:
        return value.shape, value.dtype, value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return value if value is None or isinstance(value, (int, float, str)) else id(value)
