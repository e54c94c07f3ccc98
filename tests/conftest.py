import pytest
import torch
from hypothesis import HealthCheck, settings

import stereosr_kernels as sk
from stereosr_kernels.runtime.backends import instruction_sets

settings.register_profile(
    "quick", max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poisoned_allocations(monkeypatch):
    """Fills new outputs with NaN, so that an element which a kernel skips cannot pass."""
    empty = torch.empty

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(float("nan")) if type(tensor) is torch.Tensor and tensor.is_floating_point() else tensor

    monkeypatch.setattr("stereosr_kernels.runtime.tensors.empty", poisoned)


@pytest.fixture(params=["avx512", "avx2", "simd128"])
def device(request):
    """Runs the test on each back end that this machine has, and gives the device for its tensors."""
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    with sk.backend(request.param):
        yield "cpu"
