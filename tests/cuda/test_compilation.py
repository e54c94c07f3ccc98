"""What nvcc makes of the kernels, by the build's own route: one PTX, assembled for each card."""

import re
import shutil
import subprocess

import pytest

from benchmarks.emulation.building import SOURCES, cached_build

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")

STATIC_SHARED_MEMORY = 48 * 1024  # every card allows this much without an opt-in


@pytest.fixture(scope="module")
def ptx():
    command = ["nvcc", "-std=c++17", "-arch=compute_80", "-ptx", f"-I{SOURCES}", str(SOURCES / "launches.cu")]
    return cached_build("launches.ptx", command)


def kernels(ptx, pattern=""):
    """The PTX of the kernels whose mangled names match."""
    bodies = {body.partition("(")[0]: body for body in ptx.read_text().split(".entry ")[1:]}
    matching = {name: body for name, body in bodies.items() if re.search(pattern, name)}
    assert matching
    return matching


def output_of(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_fits_the_card_without_spills(ptx, target, tmp_path):
    if target not in output_of("nvcc", "--list-gpu-code").split():
        pytest.skip(f"this nvcc does not know {target}")
    log = output_of("nvcc", "-cubin", f"-arch={target}", "--resource-usage", ptx, "-o", tmp_path / "kernels.cubin")
    reports = {report.split()[0]: report for report in log.split("Function properties for ")[1:]}
    assert reports.keys() == kernels(ptx).keys()
    for report in reports.values():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    assert max(map(int, re.findall(r"(\d+) bytes smem", log))) <= STATIC_SHARED_MEMORY


def test_tiles_arrive_by_16_byte_asynchronous_copies(ptx):
    for name, body in kernels(ptx, "_tiled_kernel").items():
        assert re.search(r"cp\.async\.cg\.shared\.global [^;]*, 16", body), name


def test_tiles_store_a_channel_pair_at_once(ptx):
    for name, body in kernels(ptx, "depthwise_conv2d_tiled_kernel").items():
        stores = set(re.findall(r"st\.global\.wb\.[a-z](\d+)", body))
        assert stores == ({"64"} if "depthwise_conv2d_tiled_kernelIf" in name else {"32"}), name


def test_sums_load_16_bytes_at_once(ptx):
    for name, body in kernels(ptx, "_sums_kernel.*Li[48]E").items():
        assert all(re.search(r"v4\.\w32", load) for load in re.findall(r"ld\.global\S+", body)), name
        assert "ld.global" in body, name


def test_no_kernel_uses_atomics(ptx):
    assert not re.search(r"\b(atom|red)\.", ptx.read_text())
