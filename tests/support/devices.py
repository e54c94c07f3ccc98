"""Marks that run a test on fewer back ends than the `device` fixture's all."""

import pytest

_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)

cpu_and_gpu = pytest.mark.parametrize("device", ["auto", _CUDA], indirect=True)
"""The processor's fastest kernels and a real GPU, for work that is too slow to emulate."""
gpu_kernels = pytest.mark.parametrize("device", ["emulated", _CUDA], indirect=True)
