"""How much of torch's machinery one call has to go through."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from stereosr_kernels.runtime.arguments import Arguments

_OPTION_TYPES = (type(None), bool, int, float, str, torch.dtype)


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def needs_plain_torch() -> bool:
    """Exporters, function transforms and forward-mode derivatives cannot see into an opaque operator."""
    return (
        is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_observed() -> bool:
    """Whether a compiler, a mode or the profiler needs to see the call as an operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._autograd._profiler_enabled()
    )


def is_eager() -> bool:
    """Whether nothing traces or watches the call, so that it may take shortcuts."""
    return not (is_observed() or needs_plain_torch())


def plain_signature(arguments: Arguments) -> Hashable | None:
    """All that the checks depend on, or None unless every tensor is an ordinary one."""
    signature: list[Hashable] = []
    for value in arguments:
        for x in value if type(value) is list else (value,):
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                if x.layout is not torch.strided or x.is_neg():
                    return None
                signature.append((x.shape, x.stride(), x.dtype, x.is_cpu))
            elif kind in _OPTION_TYPES:
                signature.append(x)
            else:
                return None
        signature.append(None)
    return tuple(signature)
