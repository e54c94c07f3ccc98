"""What the machine is, and the most arithmetic it can be seen to do."""

import functools
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.timing import seconds_per_call
from stereosr_models import devices

_PACKAGES = ("stereosr", "torch", "triton", "onnxruntime", "openvino")
_LONG_ENOUGH_SECONDS = 0.03


def describe() -> dict[str, Any]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    git = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--abbrev=40"]
    return {
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip() or None,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
        "back_ends": devices.back_ends(),
        "versions": {"python": platform.python_version(), **{name: installed.get(name) for name in _PACKAGES}},
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.machine()


@functools.cache
def peak_flops(device: str, dtype: torch.dtype) -> float:
    """The best FLOP/s of a large matrix product, through BLAS and as a 1x1 convolution: either may be far ahead."""

    def as_product(side: int) -> Callable[[], object]:
        a, b, out = (torch.randn(side, side, device=device).to(dtype) for _ in range(3))
        return lambda: torch.mm(a, b, out=out)

    def as_convolution(side: int) -> Callable[[], object]:
        pixels = torch.randn(1, side // 16, 16, side, device=device).to(dtype).permute(0, 3, 1, 2)
        weight = torch.randn(side, side, 1, 1, device=device).to(dtype)
        return lambda: F.conv2d(pixels, weight)

    best = 0.0
    for product in (as_product, as_convolution):
        for side in (256, 512, 1024, 1536, 2048, 4096, 8192):
            step = product(side)
            seconds = min(seconds_per_call(step, device) for _ in range(8))
            best = max(best, 2 * side**3 / seconds)
            if seconds > _LONG_ENOUGH_SECONDS:
                break
    return best
