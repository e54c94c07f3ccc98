"""How much of torch's machinery one call has to go through."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import Parameter

from stereosr_kernels.runtime.arguments import Arguments
from stereosr_kernels.torch_internals import is_dispatch_watched, is_exporting, is_transforming

_OPTION_TYPES = (type(None), bool, int, float, str, torch.dtype)


def needs_plain_torch() -> bool:
    """Exporters, function transforms and forward-mode derivatives cannot see into an opaque operator."""
    return is_exporting() or torch.jit.is_tracing() or is_transforming()


def is_traced() -> bool:
    """Whether the call is being recorded as a graph, which has to hold for every size."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_observed() -> bool:
    """Whether a compiler, a mode or the profiler needs to see the call as an operator."""
    return torch.compiler.is_compiling() or is_dispatch_watched()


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
