"""Runs or compiles the GPU kernels on a machine with no GPU."""

import contextlib
from collections.abc import Iterator

import stereosr_kernels as sk
from stereosr_kernels.precision import tf32
from stereosr_kernels.runtime import self_check


@contextlib.contextmanager
def emulated_gpu() -> Iterator[None]:
    """Runs the ops inside the block on their GPU kernels, emulated on CPU tensors, with TF32 and the self-check off."""
    # Imported here, so that the CUDA emulation can be used without Triton.
    from benchmarks.emulation.cuda import emulated_cuda
    from benchmarks.emulation.interpreter import interpreted

    with sk.backend("gpu"), self_check.skipped(), tf32(False), interpreted(), emulated_cuda():
        yield
