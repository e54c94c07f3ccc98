"""How Triton kernels are declared and launched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from stereosr_kernels.runtime.tensors import PerView

Pair = tuple[Tensor, Tensor] | None
"""A per-view argument as kernels take it: the left and the right tensor, which may be the same one."""


_device_capability = functools.cache(torch.cuda.get_device_capability)


def compute_capability(x: Tensor) -> int:
    """Of the GPU that holds `x`, such as 90. For an emulator's CPU tensors, that of the target it compiles for."""
    if not x.is_cuda:
        return driver.active.get_current_target().arch
    major, minor = _device_capability(x.device)
    return 10 * major + minor


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no specialisation on arguments annotated as integers: one binary serves every image size."""
    annotations = inspect.get_annotations(function)
    sizes = [name for name, kind in annotations.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def launch(
    compiled: Any,
    programs: int,
    out: Tensor,
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> None:
    """Runs `compiled(out, *arguments)` on `out`'s device. Only a grid's first axis goes beyond 65,535 programs.

    Left alone, ptxas may spill to fit one more program on a multiprocessor. `registers` sets a thread's budget instead.
    """
    limit = {"maxnreg": registers} if registers else {}
    with torch.cuda.device_of(out):
        compiled[(programs,)](out, *arguments, num_warps=warps, num_stages=stages, **limit)


def pair(parameter: PerView) -> Pair:
    return (parameter[0], parameter[-1]) if parameter else None
