"""Registers an op with torch as two opaque operators, `stereosr::NAME` and `stereosr::NAME_backward`."""

import functools
import sys
from typing import Any, Generic, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stereosr_kernels.runtime import self_check
from stereosr_kernels.runtime.arguments import A, Gradients, convert, tensors_in
from stereosr_kernels.runtime.backends import on_gpu, reason_for_reference
from stereosr_kernels.runtime.checks import check_map
from stereosr_kernels.runtime.definition import Definition, gradient_layout
from stereosr_kernels.runtime.tensors import PerView

_LIBRARY = torch.library.Library("stereosr", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    PerView: "Tensor[]",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


def _needs_plain_torch() -> bool:
    """Exporters, function transforms and forward-mode derivatives cannot see into an opaque operator."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class Operator(Generic[A]):
    """Call it with the op's arguments to get the result, differentiable, from the right back end."""

    def __init__(self, definition: Definition[A]) -> None:
        self.definition = definition
        name = definition.name
        hints = get_type_hints(definition.arguments)
        fields = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in hints.items())
        backward_fields = f"Tensor grad, Tensor[] outputs, str wanted, {fields}"
        self.forward_op = _define(name, fields, self._forward, self._fake_forward)
        self.backward_op = _define(f"{name}_backward", backward_fields, self._backward, self._fake_backward)
        torch.library.register_autograd(self.forward_op, self._differentiate, setup_context=self._save, lib=_LIBRARY)

    def __call__(self, arguments: A) -> Tensor:
        if reason_for_reference(arguments.x.device, arguments.dtype) or _needs_plain_torch():
            arguments.check()
            return self.definition.reference(arguments)
        return self.forward_op(*arguments)[0]

    def _checked(self, values: tuple[Any, ...]) -> A:
        arguments = self.definition.arguments(*values)
        arguments.check()
        return arguments

    def _fake_forward(self, *values: Any) -> list[Tensor]:
        return self._checked(values).new_outputs()

    def _forward(self, *values: Any) -> list[Tensor]:
        arguments = self._checked(values)
        if arguments.x.shape[0] == 0:
            return arguments.new_outputs()
        if on_gpu(arguments.x) and not self_check.trusted(self.definition, arguments, backward=False):
            result, *statistics = arguments.new_outputs()
            return [result.copy_(self.definition.reference(arguments)), *(tensor.zero_() for tensor in statistics)]
        return self.definition.run_forward(arguments)

    def _fake_backward(self, grad: Tensor, outputs: list[Tensor], wanted: str, *values: Any) -> list[Tensor]:
        arguments = self.definition.arguments(*values)
        layouts = [gradient_layout(arguments, name) for name in wanted.split()]
        return [torch.empty(s, dtype=dtype, device=grad.device, memory_format=layout) for s, dtype, layout in layouts]

    def _backward(self, grad: Tensor, outputs: list[Tensor], wanted: str, *values: Any) -> list[Tensor]:
        arguments, names = self._checked(values), wanted.split()
        expected = arguments.new_outputs()
        check_map("the gradient", grad, arguments.x, expected[0].shape)
        if self.definition.keeps_outputs and [(t.shape, t.dtype) for t in outputs] != [
            (t.shape, t.dtype) for t in expected
        ]:
            raise ValueError("the saved outputs do not belong to these arguments")
        del expected
        if arguments.x.shape[0] == 0:
            return [tensor.zero_() for tensor in self._fake_backward(grad, outputs, wanted, *values)]
        if on_gpu(grad) and not self_check.trusted(self.definition, arguments, backward=True):
            gradients = self.definition.detached_reference_gradients(arguments, grad, names)
        else:
            gradients = self.definition.run_backward(arguments, grad, outputs, names)
        return [_conform(gradients[name], *gradient_layout(arguments, name)) for name in names]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        arguments = self.definition.arguments(*inputs)
        if "residual" in arguments._fields:
            arguments = arguments._replace(residual=None)
        kept = output if self.definition.keeps_outputs else []
        ctx.save_for_backward(*(tensor for value in arguments for tensor in tensors_in(value)), *kept)
        ctx.template = convert(arguments, _placeholder, _placeholder)
        ctx.mark_non_differentiable(*output[1:])

    def _differentiate(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        arguments = convert(ctx.template, lambda _: next(saved), lambda _: next(saved))
        # The dispatcher drops trailing arguments that equal their default; ours have none, so all are here.
        needs = dict(zip(arguments._fields, ctx.needs_input_grad, strict=True))
        needed = [name for name, need in needs.items() if (any(need) if isinstance(need, (list, tuple)) else need)]
        wanted = [name for name in needed if name != "residual"]
        gradients: Gradients = {}
        if wanted and torch.is_grad_enabled():
            gradients = self.definition.reference_gradients(arguments, grads[0], wanted)
        elif wanted:
            found = self.backward_op(grads[0], list(saved), " ".join(wanted), *arguments)
            gradients = dict(zip(wanted, found, strict=True))
        if "residual" in needed:
            gradients["residual"] = grads[0]
        return tuple(
            _per_tensor(gradients.get(name), value) for name, value in zip(arguments._fields, arguments, strict=True)
        )


def _define(name: str, fields: str, real: Any, fake: Any) -> Any:
    _LIBRARY.define(f"{name}({fields}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    untraced = torch._disable_dynamo(functools.partial(real))

    def run(*values: Any) -> list[Tensor]:
        # Dynamo must not trace into the kernels' Python, but importing it only to say so would take seconds.
        return untraced(*values) if "torch._dynamo" in sys.modules else real(*values)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stereosr::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.stereosr, name).default


_NOTHING = torch.empty(0)


def _placeholder(_: Tensor) -> Tensor:
    return _NOTHING


def _conform(gradient: Tensor, shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    shaped = gradient if gradient.shape == shape else gradient.reshape(shape)
    return shaped.to(dtype).contiguous(memory_format=layout)


def _per_tensor(gradient: Tensor | None, value: Any) -> Any:
    """One field's gradient in the structure of its value."""
    if not isinstance(value, list):
        return gradient
    if gradient is None:
        return [None] * len(value)
    return [gradient] if len(value) == 1 else list(gradient.unflatten(0, (2, value[0].shape[0])).unbind())
