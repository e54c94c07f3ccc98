"""What autograd keeps of a call, and its node for calls that skip the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from stereosr_kernels.backends import on_gpu
from stereosr_kernels.runtime.arguments import A, Arguments, convert, is_map, tensors_in
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.layout import has_channels_inside
from stereosr_kernels.runtime.routing import is_observed

_NOTHING = torch.empty(0)


def save_call(ctx: Any, definition: Definition[A], arguments: A, outputs: list[Tensor]) -> list[Tensor]:
    ctx.channels_first = {
        (name, index)
        for name, value in zip(arguments._fields, arguments, strict=True)
        if is_map(name, value)
        for index, x in enumerate(tensors_in(value))
        if not has_channels_inside(x)
    }
    if "residual" in arguments._fields:
        arguments = arguments._replace(residual=None)
    saved = [x for value in arguments for x in tensors_in(value)] + definition.kept(outputs)
    ctx.save_for_backward(*saved)
    ctx.template = convert(arguments, lambda _: _NOTHING, lambda _: _NOTHING)
    # Autograd would otherwise fill a tensor of zeros for each statistic.
    ctx.set_materialize_grads(False)
    return saved


def saved_call(ctx: Any, tensors: tuple[Tensor, ...]) -> tuple[Any, list[Tensor]]:
    """The arguments without their residual, and the kept outputs, from `ctx.saved_tensors`."""
    saved = iter(tensors)
    return convert(ctx.template, lambda _: next(saved), lambda _: next(saved)), list(saved)


def _forms(tensors: Any) -> list[tuple[Any, ...]]:
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


class DirectCall(torch.autograd.Function):
    """For arguments that the CPU kernels can take as they are. `tensors` are those in the arguments, in order."""

    @staticmethod
    def forward(ctx: Any, operator: Any, arguments: Arguments, *tensors: Tensor) -> Tensor:
        outputs = operator.run_ready(arguments)
        ctx.forms = _forms(save_call(ctx, operator.definition, arguments, outputs))
        ctx.operator = operator
        ctx.owners = [name for name, value in zip(arguments._fields, arguments, strict=True) for _ in tensors_in(value)]
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), saved = grads, ctx.saved_tensors
        arguments, outputs = saved_call(ctx, saved)
        needs = zip(ctx.owners, ctx.needs_input_grad[2:], strict=True)
        needed = list(dict.fromkeys(name for name, need in needs if need))
        # Hooks, or an assignment to `.data`, may have changed what was saved.
        ready = (
            type(grad) is Tensor and not (is_observed() or on_gpu(grad) or grad.is_neg()) and _forms(saved) == ctx.forms
        )
        gradients = ctx.operator.gradients(arguments, grad, outputs, needed, ctx.channels_first, ready)
        found = zip(arguments._fields, gradients, strict=True)
        owned = [gradient for name, gradient in found if name in ctx.owners]
        return None, None, *(x for gradient in owned for x in (gradient if isinstance(gradient, list) else [gradient]))
