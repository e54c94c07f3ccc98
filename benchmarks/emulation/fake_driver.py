"""A Triton driver with no card: a launch compiles exactly what it would for a target, and is recorded, not run."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
"""The bytes that one program may use, by compute capability."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    """Triton's `CompiledKernel`."""
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def ptx(self) -> str:
        return self.kernel.asm["ptx"]

    @property
    def shared_bytes(self) -> int:
        return self.kernel.metadata.shared

    @property
    def registers(self) -> int:
        return _resources(self.kernel.kernel)["REG"]

    @property
    def spilled_bytes(self) -> int:
        return _resources(self.kernel.kernel)["STACK"]


@functools.cache
def _resources(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK):(\d+)", usage)}


@dataclass(frozen=True)
class _Driver:
    capability: int

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels by device number, so each target gets one that no real card has.
        return 1000 + self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def targeting(capability: int) -> contextlib.AbstractContextManager[Any]:
    """Makes launches inside the block take the settings of a compute capability such as 90."""
    return mock.patch.object(driver, "_active", _Driver(capability))


@contextlib.contextmanager
def compiled_for(capability: int, into: list[Any] | None = None) -> Iterator[list[Launch]]:
    """Gives the list of the Triton launches inside the block, compiled for a compute capability such as 90."""
    launches: list[Launch] = [] if into is None else into
    compile_only: Callable[..., Any] = JITFunction.run

    def record(kernel: JITFunction, *, grid: tuple[int, ...], warmup: bool, **keywords: Any) -> None:
        compiled = compile_only(kernel, grid=grid, warmup=True, **keywords)
        launches.append(Launch(compiled, grid, {name: keywords[name] for name in kernel.arg_names}))

    with targeting(capability), mock.patch.object(JITFunction, "run", record):
        yield launches
