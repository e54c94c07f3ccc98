"""Compiles the Triton kernels for real cards, and reads what the compiler made."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from benchmarks.emulation.fake_driver import SHARED_MEMORY
from tests.gpu.variants import FORMS, PRECISIONS, Variant

ROOT = Path(__file__).resolve().parents[2]
OLDEST_TRITON = ROOT / "build" / "triton-3.6"
WITH_PRODUCTS = ("_project", "_weight_gradients", "_norm_gate", "_attend", "_attention_gradients")

# Every form, target and precision at least once, and the variants that come closest to a limit.
SAMPLE = [
    *[(90, Variant(form, 64, "bf16-autocast")) for form in ("gelu", "gains", "query", "attention")],
    (90, Variant("attention", 48, "fp32")),
    (90, Variant("norm", 180, "fp16")),
    (80, Variant("simple", 48, "fp32")),
    (80, Variant("attention", 180, "bf16")),
    (80, Variant("attention", 64, "tf32")),
    (86, Variant("attention", 128, "fp16")),
    (86, Variant("normed", 180, "tf32")),
    (89, Variant("flat", 128, "fp16-autocast")),
    (100, Variant("value", 48, "bf16")),
    (100, Variant("attention", 96, "bf16")),
    (120, Variant("pooled", 96, "tf32")),
    (120, Variant("plain", 5, "fp16")),
]
WIDTHS = (5, 48, 64, 70, 96, 128, 180, 320, 1024)


def faults(capability, variant):
    for launch in variant.launches(capability):
        if launch.shared_bytes > SHARED_MEMORY[capability]:
            yield f"{launch.name} needs {launch.shared_bytes} bytes of shared memory"
        if capability in (80, 90) and launch.spilled_bytes:
            yield f"{launch.name} spills {launch.spilled_bytes} bytes"
        if re.search(r"\b(atom|red)\.global", launch.ptx):
            yield f"{launch.name} uses atomics"
        tensor_cores = bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", launch.ptx))
        if tensor_cores != (launch.name in WITH_PRODUCTS and variant.precision != "fp32"):
            yield f"{launch.name} {'uses' if tensor_cores else 'does not use'} tensor cores"
        if tensor_cores and re.search(r"= tt\.dot .*-> tensor<[^>]*#blocked", launch.kernel.asm["ttgir"]):
            yield f"{launch.name} has a product that misses the tensor cores"
        wide_loads = re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", launch.ptx)
        if variant.channels % 16 == 0 and not wide_loads:
            yield f"{launch.name} has no 16-byte loads"


@pytest.mark.parametrize(("capability", "variant"), SAMPLE, ids=str)
def test_sample_fits_its_card(capability, variant):
    assert list(faults(capability, variant)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("capability", "form"), list(itertools.product(SHARED_MEMORY, FORMS)))
def test_every_variant_fits_every_card(capability, form):
    variants = [Variant(form, channels, precision) for channels in WIDTHS for precision in PRECISIONS]
    assert [f"{variant}: {fault}" for variant in variants for fault in faults(capability, variant)] == []


@pytest.mark.parametrize("form", ["gelu", "gains", "attention"])
def test_one_binary_serves_every_size(form):
    variant = Variant(form, 64, "bf16-autocast")
    usual = [launch.kernel.hash for launch in variant.launches(90)]
    for size in [(2, 1, 1), (32, 16, 64), (2, 541, 961), (2, 40_000, 70_000), (200_000, 1, 3)]:
        launches = variant.launches(90, size)
        assert [launch.kernel.hash for launch in launches] == usual
        assert all(len(launch.grid) == 1 and 0 < launch.grid[0] < 2**31 for launch in launches)


@pytest.mark.parametrize(
    ("tests", "marker"),
    [
        (["test_compilation.py::test_sample_fits_its_card", "test_interpreter.py"], "not exhaustive"),
        pytest.param(["test_compilation.py::test_every_variant_fits_every_card"], "", marks=pytest.mark.exhaustive),
    ],
    ids=["sample", "every"],
)
def test_under_the_oldest_triton(tests, marker):
    if triton.__version__.startswith("3.6"):
        pytest.skip("this run already uses Triton 3.6")
    if not (OLDEST_TRITON / "triton").exists():
        pytest.skip("needs `pip install --no-deps --target build/triton-3.6 triton==3.6.0`")
    command = [sys.executable, "-m", "pytest", "-q", "-m", marker, *(f"tests/gpu/{test}" for test in tests)]
    environment = os.environ | {"PYTHONPATH": str(OLDEST_TRITON)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
