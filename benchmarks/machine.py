"""What the machine is, and the most arithmetic it can be seen to do."""

import functools
import importlib.metadata
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import seconds_per_call
from stereosr_kernels import __version__
from stereosr_models import devices

_PACKAGES = ("torch", "triton", "onnxruntime", "openvino")
_LONG_ENOUGH_SECONDS = 0.03


def describe() -> dict[str, Any]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "commit": _commit(),
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "back_ends": devices.back_ends(),
        "versions": {
            "python": platform.python_version(),
            "stereosr": __version__,
            **{name: installed.get(name) for name in _PACKAGES},
        },
    }


def _commit() -> str | None:
    """None for a copy of the sources, on a machine that may have no git."""
    root = Path(__file__).parents[1]
    if not ((root / ".git").exists() and shutil.which("git")):
        return None
    git = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
    return subprocess.run(git, capture_output=True, text=True).stdout.strip() or None


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.machine()


def _through_torch(a: Tensor, b: Tensor) -> Callable[[], object]:
    out = torch.empty_like(a)
    return lambda: torch.mm(a, b, out=out)


def _through_onednn(a: Tensor, b: Tensor) -> Callable[[], object]:
    return functools.partial(F.linear, a.to_mkldnn(), b.to_mkldnn())


@functools.cache
def peak_flops(device: str, dtype: torch.dtype) -> float:
    """The best FLOP/s seen in square matrix products of growing size."""
    products = [_through_torch]
    if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(_through_onednn)  # torch's float32 BLAS reaches only half as much on AMD processors.
    # A processor with no half-precision products can still do them at the speed of float32.
    best = peak_flops(device, torch.float32) if device == "cpu" and dtype != torch.float32 else 0.0
    for product in products:
        for side in (256, 512, 1024, 1536, 2048, 4096, 8192):
            step = product(*torch.randn(2, side, side, device=device).to(dtype))
            seconds = min(seconds_per_call(step, device) for _ in range(8))
            best = max(best, 2 * side**3 / seconds)
            if seconds > _LONG_ENOUGH_SECONDS:
                break
    return best
