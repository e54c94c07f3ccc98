"""Makes one module instance run a pattern, by moving it to a subclass of its class. Nothing else changes."""

import functools
import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels.backends import reason_for_reference
from stereosr_kernels.fusion.inspection import bypassed, hindrance
from stereosr_kernels.fusion.layouts import Layouts, imitate
from stereosr_kernels.fusion.pattern import Inputs, Pattern
from stereosr_kernels.runtime.checks import autocasting
from stereosr_kernels.runtime.routing import is_traced
from stereosr_kernels.torch_internals import is_exporting
from stereosr_kernels.utils import first_parameter

_MOST_FORMS = 64


@dataclass(frozen=True)
class Swap:
    """A pattern, and the conditions under which it was checked."""

    pattern: Pattern
    argument_names: tuple[str, ...]
    layouts: Layouts | None
    outline: tuple[str, ...]
    """The class names of the layers that it bypasses, with any unusual padding mode."""
    unprofitable: set[Hashable] = field(default_factory=set, compare=False)
    """Forms of input that did not pay. Deciding again would cost a small block a twentieth of its time."""

    def is_known_not_to_pay(self, x: Any) -> bool:
        return not is_traced() and type(x) is Tensor and _form(x) in self.unprofitable

    def positional(self, args: Inputs, kwargs: dict[str, Any]) -> Inputs | None:
        """The call's arguments in order, if they are exactly the checked ones."""
        rest = self.argument_names[len(args) :]
        if len(args) + len(kwargs) != len(self.argument_names) or not all(name in kwargs for name in rest):
            return None
        return (*args, *[kwargs[name] for name in rest])

    def applies(self, module: nn.Module, inputs: Inputs) -> bool:
        x = inputs[0]
        if not isinstance(x, Tensor) or not self.pattern.accepts(module, *inputs):
            return False
        # Under export the pattern runs as plain PyTorch that holds for every size, which released code often does not.
        exporting = is_exporting() or torch.jit.is_tracing()
        if not exporting and reason_for_reference(x.device, x.dtype):
            return False
        if not (is_traced() or self.pattern.pays(module, *inputs)):
            if len(self.unprofitable) < _MOST_FORMS:
                self.unprofitable.add(_form(x))
            return False
        layers = bypassed(module, self.pattern.delegates(module))
        if _outline(layers) != self.outline or any(hindrance(layer) for layer in layers):
            return False
        if self.layouts is not None and self.layouts.after(x) is None:
            return False
        parameter = first_parameter(module)
        return parameter is None or parameter.dtype == x.dtype or autocasting(x)


def _form(x: Tensor) -> Hashable:
    return tuple(x.shape), x.stride(), x.is_cpu


def _outline(layers: list[nn.Module]) -> tuple[str, ...]:
    modes = [vars(layer).get("padding_mode", "zeros") for layer in layers]
    return tuple(
        [type(layer).__name__ + ("" if mode == "zeros" else mode) for layer, mode in zip(layers, modes, strict=True)]
    )


def describe(module: nn.Module, pattern: Pattern, arity: int, layouts: Layouts | None) -> Swap:
    names = [*inspect.signature(module.forward).parameters, *[""] * arity][:arity]
    return Swap(pattern, tuple(names), layouts, _outline(bypassed(module, pattern.delegates(module))))


@functools.cache
def _fused_class(original: Any) -> type[nn.Module]:
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        swap = self._swap
        inputs = None if args and swap.is_known_not_to_pay(args[0]) else swap.positional(args, kwargs)
        if inputs is None or not swap.applies(self, inputs):
            return original.forward(self, *args, **kwargs)
        results = swap.pattern.forward(self, *inputs)
        return results if swap.layouts is None else imitate(results, swap.layouts.after(inputs[0]))

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has none that can be imported.
        return new_fused, (original,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_original_class": original}
    return type(f"Fused{original.__name__}", (original,), members)


def new_fused(original: Any) -> nn.Module:
    """An empty fused module for pickle to fill. Stored models name this function, so it must stay importable."""
    fused = _fused_class(original)
    return fused.__new__(fused)


def installed(module: nn.Module) -> Swap | None:
    return vars(module).get("_swap")


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_original_class", type(module))


def install(module: nn.Module, swap: Swap) -> None:
    module.__class__ = _fused_class(original_class(module))
    vars(module)["_swap"] = swap


def remove(module: nn.Module) -> None:
    if installed(module):
        module.__class__ = original_class(module)
        del vars(module)["_swap"]
