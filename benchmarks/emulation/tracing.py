"""Lists what code would launch on an H100: our kernels, and torch's own ops between them. Nothing is computed."""

import contextlib
import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import stereosr_kernels as sk
from benchmarks.emulation import fake_driver
from benchmarks.emulation.cuda import CudaLaunch, recorded_cuda
from stereosr_kernels.precision import tf32
from stereosr_kernels.runtime import self_check
from stereosr_kernels.runtime.flops import forward_flops
from stereosr_kernels.runtime.operator import Operator

_Key = torch._C.DispatchKey
_OPERATORS: dict[str, Operator[Any]] = {
    module.operator.definition.name: module.operator for module in vars(sk.ops).values() if hasattr(module, "operator")
}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "as_strided_", "resize_", "detach_", "_local_scalar_dense")


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    """"triton", "cuda" or "torch"."""
    tensors: list[Tensor]
    """Each one that it reads or writes, once."""
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def moved_bytes(self) -> int:
        return sum(stored_elements(tensor) * tensor.element_size() for tensor in self.tensors)


@dataclass(frozen=True)
class Call:
    """One operator, ours or torch's. `flops` are those of its convolutions and matrix products."""

    name: str
    flops: int
    launches: list[Launch]


def stored_elements(tensor: Tensor) -> int:
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _tensors(values: Any) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}.values())


def _described(launch: fake_driver.Launch | CudaLaunch | Launch) -> Launch:
    if isinstance(launch, fake_driver.Launch):
        return Launch(launch.name, "triton", _tensors(launch.arguments), launch.registers, launch.shared_bytes)
    return Launch(launch.kernel, "cuda", _tensors(launch.tensors)) if isinstance(launch, CudaLaunch) else launch


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.pending: list[Any] = []
        self._inside_ours = False
        self._known_flops: dict[Hashable, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "stereosr":
            return self._run_body(op, name, args)
        if op.namespace != "aten":
            return op(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd):
            # Only their parts show whether `to`, `reshape` or `contiguous` copies.
            with self:
                return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        if (_tensors(result) or op._schema.is_mutable) and not op.is_view and not name.startswith(_NO_KERNEL):
            self.pending.append(Launch(name, "torch", _tensors((args, kwargs, result))))
            if not self._inside_ours:
                count = flop_registry.get(op.overloadpacket)
                self._close(f"torch.{name}", count(*args, **kwargs, out_val=result) if count else 0)
        return result

    def _run_body(self, op: Any, name: str, args: tuple[Any, ...]) -> Any:
        """Fake tensors would otherwise take the operator's shape function, which launches nothing."""
        self._inside_ours = True
        with self:
            result = op._op_dk(_Key.CompositeExplicitAutograd, *args)
        self._inside_ours = False
        operator = _OPERATORS[name.removesuffix("_backward")]
        flops = self._forward_flops(operator, args[-len(operator.definition.arguments._fields) :])
        self._close(name, flops * (2 if op is operator.backward_op else 1))
        return result

    def _forward_flops(self, operator: Operator[Any], values: tuple[Any, ...]) -> int:
        key = operator, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(values))
        if key not in self._known_flops:
            self._known_flops[key] = forward_flops(operator.definition, operator.definition.arguments(*values))
        return self._known_flops[key]

    def _close(self, name: str, flops: int) -> None:
        self.calls.append(Call(name, flops, [_described(launch) for launch in self.pending]))
        self.pending.clear()


@contextlib.contextmanager
def traced() -> Iterator[list[Call]]:
    """Gives the calls made inside the block, which must itself be inside a `FakeTensorMode`. TF32 is off."""
    tracer = _Tracer()
    with (
        sk.backend("gpu"),
        self_check.skipped(),
        tf32(False),
        fake_driver.compiled_for(90, tracer.pending),
        recorded_cuda(tracer.pending),
        warnings.catch_warnings(),
        tracer,
    ):
        # Triton reads addresses only to see that they are aligned.
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield tracer.calls
