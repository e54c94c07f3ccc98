import subprocess
from pathlib import Path

import pytest

from benchmarks.emulation.building import cached_build, compiler_command

DRIVER = Path(__file__).with_name("exercise.cpp")
SANITIZERS = {"memory": "address,alignment,signed-integer-overflow", "races": "thread"}


def exercise(check, *fault):
    flags = [f"-fsanitize={SANITIZERS[check]}", "-fno-sanitize-recover=all", "-DEMULATE_WITH_THREADS", "-Og", "-g1"]
    program = cached_build(check, [*compiler_command(), *flags, str(DRIVER)], DRIVER)
    return subprocess.run([program, *fault], capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("check", SANITIZERS)
def test_kernels_are_clean(check):
    result = exercise(check)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("check", "fault", "report"),
    [
        ("memory", "short-output", "heap-buffer-overflow"),
        ("memory", "short-shared-memory", "global-buffer-overflow"),
        ("races", "missing-barrier", "data race"),
    ],
)
def test_faults_are_found(check, fault, report):
    result = exercise(check, fault)
    assert result.returncode != 0
    assert report in result.stderr
