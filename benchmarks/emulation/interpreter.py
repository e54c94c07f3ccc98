"""Runs Triton kernels on CPU tensors in Triton's interpreter, in a process that can also compile them.

The stock interpreter computes on bfloat16's raw bits, ignores TF32 and touches any address. This mends all three.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from benchmarks.emulation.fake_driver import targeting


def _widened(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bfloat16(handle: TensorHandle) -> TensorHandle:
    rounded = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _as_tf32(handle: TensorHandle) -> TensorHandle:
    bits = np.ascontiguousarray(handle.data).view(np.uint32)
    return TensorHandle((bits & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


class _Builder(InterpreterBuilder):
    """The interpreter's operations, closer to what a card does."""

    def __init__(self) -> None:
        super().__init__()
        # These checks only act in debug builds, yet would take most of the time.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.spans: list[tuple[int, int]] = []

    def cast_impl(self, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        wide = _widened(source)
        return _as_bfloat16(wide) if target.scalar == tl.bfloat16 else super().cast_impl(wide, target)

    def binary_op(self, left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
        result = super().binary_op(_widened(left), _widened(right), operation)
        if left.dtype.scalar != tl.bfloat16:
            return result
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else _as_bfloat16(result)

    def create_dot(self, left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> TensorHandle:
        if min(*left.data.shape, *right.data.shape) < 16:
            raise ValueError(f"a product of {left.data.shape} and {right.data.shape} has a side below 16")
        operand = _as_tf32 if left.dtype.scalar == tl.float32 and precision.name == "TF32" else _widened
        return super().create_dot(operand(left), operand(right), total, precision, *rest)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *rest: Any) -> TensorHandle:
        if other is None and not mask.data.all():
            raise ValueError("a masked load without `other` is undefined on a GPU")
        self._check_bounds(pointers, mask)
        return super().create_masked_load(pointers, mask, other, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
        self._check_bounds(pointers, mask)
        super().create_masked_store(pointers, value, mask, *rest)

    def _check_bounds(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            lowest, highest = int(addresses.min()), int(addresses.max())
            if not any(start <= lowest and highest < end for start, end in self.spans):
                raise IndexError("a kernel reached outside its tensors")


def _memoised_types() -> list[Any]:
    """Patches that spare the interpreter from describing the same few types again at every step."""
    init_type, init_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    known: dict[Any, Any] = {}

    def block_type(self: Any, element: tl.dtype, shape: Any) -> None:
        key = element.name, *[getattr(side, "value", side) for side in shape]
        if key not in known:
            init_type(self, element, shape)
            known[key] = vars(self)
        self.__dict__ = known[key]

    def tensor(self: Any, handle: TensorHandle, kind: tl.dtype) -> None:
        if kind.name not in known:
            init_tensor(self, None, kind)
            known[kind.name] = dict(vars(self))
        vars(self).update(known[kind.name], handle=handle)

    def dtype(kind: tl.dtype) -> Any:
        key = "numpy", kind.name
        return known[key] if key in known else known.setdefault(key, numpy_dtype(kind))

    return [
        mock.patch.object(tl.block_type, "__init__", block_type),
        mock.patch.object(tl.tensor, "__init__", tensor),
        mock.patch.object(interpreter, "_get_np_dtype", dtype),
    ]


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


def _argument(value: Any, annotation: Any) -> Any:
    if annotation is tl.constexpr:
        return value
    converted = interpreter._implicit_cvt(value)
    return converted.to(annotation) if annotation is tl.int64 else converted


def _with_a_roomy_stack(function: Callable[..., None]) -> Callable[..., None]:
    """CPython maps and unmaps memory whenever calls cross the end of a 16 KiB chunk of its stack, which can triple the
    interpreter's time. One huge frame gets a chunk with room for all those after it.
    """
    function.__code__ = function.__code__.replace(co_stacksize=1 << 17)
    return function


@contextlib.contextmanager
def interpreted(programs: slice = slice(None)) -> Iterator[None]:
    """Interprets every Triton launch inside the block. `programs` picks a part of each grid, for very large maps."""
    builder = _Builder()

    @_with_a_roomy_stack
    def run(kernel: JITFunction, *, grid: tuple[int], **keywords: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(keywords) if isinstance(leaf, torch.Tensor)]
        builder.spans = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        parameters = inspect.signature(kernel.fn).parameters.values()
        arguments = [_argument(keywords[parameter.name], parameter.annotation) for parameter in parameters]
        builder.set_grid_dim(*grid, 1, 1)
        # Masked lanes may overflow, as they silently do on a card.
        with np.errstate(all="ignore"):
            for program in range(*grid)[programs]:
                builder.set_grid_idx(program, 0, 0)
                _call(kernel, *arguments)

    with contextlib.ExitStack() as stack:
        stack.enter_context(targeting(90))
        stack.enter_context(mock.patch.object(interpreter, "interpreter_builder", builder))
        stack.enter_context(mock.patch.object(interpreter.interpreter_semantic, "builder", builder))
        stack.enter_context(mock.patch.multiple(JITFunction, run=run, __call__=_call))
        for patch in _memoised_types():
            stack.enter_context(patch)
        # Triton patches the language modules that a function's globals name: `tl` here, and `core` in its library.
        for function in (_argument, tl.standard.cdiv.fn):
            scope = interpreter._patch_lang(function)
            stack.callback(scope.restore)
        # Triton 3.6's own conversion fails with numpy 2.4.
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        yield
