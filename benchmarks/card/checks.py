"""The parts that run other programs: the build, the tests and compute-sanitizer."""

import os
import sys

from benchmarks.card.processes import Finished, run_all
from benchmarks.card.session import ROOT, Session

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
_MOST_SHARDS = 12


def _record(session: Session, step: str, finished: Finished) -> bool:
    session.record(step, f"{step}: {finished.describe()}", finished.status != 0, status=finished.status)
    for line in finished.output.splitlines():
        if line.startswith("ERROR") or " FAILED " in line:
            session.say(f"    {line[:200]}")
    return finished.status == 0


def build(session: Session) -> None:
    """Incremental, so a second run on the same machine loses no time. A rehearsal leaves the tree's modules alone."""
    import pybind11

    folder = ROOT / "build" / ("card-rehearsal" if session.rehearsal else "card")
    destination = folder if session.rehearsal else ROOT / "stereosr_kernels"
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    # Naming the targets makes a missing nvcc an error.
    targets = ["_cpu"] if session.rehearsal else ["_cpu", "_cuda"]
    steps = {
        "configure": ["cmake", "-GNinja", "-S", str(ROOT), "-B", str(folder), *definitions],
        "compile": ["cmake", "--build", str(folder), "--target", *targets, "--", "-k0"],
    }
    for step, command in steps.items():
        if not _record(session, step, *run_all(session, [command])):
            return


def tests(session: Session) -> None:
    """Dealt out to several processes, because most of the time goes on compiling Triton kernels on the CPU."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    selection = ["tests/ops/test_norm.py", "-k", "emulated"] if session.rehearsal else ["-m", "cuda"]
    (collection,) = run_all(session, [[*pytest, *selection, "-q", "--collect-only", "--continue-on-collection-errors"]])
    _record(session, "collection", collection)
    names = [line for line in collection.output.splitlines() if line.startswith("tests/") and "::" in line]
    count = min(len(names), os.cpu_count() or 1, _MOST_SHARDS)
    shards = [[*pytest, "-v", "--tb=short", *names[index::count]] for index in range(count)]
    for index, finished in enumerate(run_all(session, shards, OMP_NUM_THREADS="1"), 1):
        _record(session, f"shard {index} of {count}", finished)


def sanitizer(session: Session) -> None:
    exercise = [sys.executable, "-m", "benchmarks.card.exercise"]
    if session.rehearsal:
        _record(session, "exercise", *run_all(session, [[*exercise, "--rehearse"]]))
        return
    # A plain run first, so that compiling and self-checks are not repeated under every tool.
    _record(session, "exercise", *run_all(session, [exercise]))
    commands = [["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *exercise] for tool in SANITIZERS]
    # torch's pool would hide an overrun inside one of its large blocks.
    for tool, finished in zip(SANITIZERS, run_all(session, commands, PYTORCH_NO_CUDA_MEMORY_CACHING="1"), strict=True):
        _record(session, tool, finished)
