"""The parts that run other programs: the build, the tests and compute-sanitizer."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.card import outcomes
from benchmarks.card.processes import Finished, run_all
from benchmarks.card.session import ROOT, Session, append

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
_MOST_SHARDS = 12


def _record(session: Session, step: str, finished: Finished) -> bool:
    session.record(step, f"{step}: {finished.describe()}", finished.status != 0, status=finished.status)
    for line in finished.output.splitlines():
        if line.startswith("ERROR"):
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


def gpu_tests(session: Session, options: Sequence[str] = (), beside: Sequence[Sequence[str]] = ()) -> None:
    """Dealt out to several processes, because most of the time goes on compiling Triton kernels on the CPU.

    `options` are for pytest. The commands in `beside` run at the same time, and their outcome is only logged.
    """
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options]
    selection = ["tests/ops/test_norm.py", "-k", "emulated"] if session.rehearsal else ["-m", "cuda"]
    (collection,) = run_all(session, [[*pytest, *selection, "-q", "--collect-only", "--continue-on-collection-errors"]])
    _record(session, "collection", collection)
    names = [line for line in collection.output.splitlines() if line.startswith("tests/") and "::" in line]
    run_tests(session, pytest, names, beside)


def run_tests(session: Session, pytest: list[str], names: list[str], beside: Sequence[Sequence[str]] = ()) -> None:
    count = min(len(names), os.cpu_count() or 1, _MOST_SHARDS)
    shards = [[*pytest, "-p", outcomes.__name__, "--tb=short", *names[index::count]] for index in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        finished = run_all(session, [*shards, *beside], OMP_NUM_THREADS="1", **{outcomes.FOLDER_VARIABLE: folder})
        found = outcomes.read(Path(folder))
    for index, shard in enumerate(finished[:count], 1):
        _record(session, f"shard {index} of {count}", shard)
    _record_verdict(session, names, found)


def _record_verdict(session: Session, names: list[str], found: dict[str, outcomes.Outcome]) -> None:
    groups: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": [], "unfinished": []}
    for name in names:
        groups[found[name].result if name in found else "unfinished"].append(name)
    for name in groups["failed"]:
        session.say(f"    failed: {name}")
        append(session.log, f"{name}\n{found[name].details}")
    verdict = (
        "failed" if groups["failed"] else "incomplete" if groups["unfinished"] or not groups["passed"] else "passed"
    )
    counts = ", ".join(f"{len(group)} {result}" for result, group in groups.items())
    session.record("verdict", f"tests {verdict}: {counts}", verdict != "passed", verdict=verdict, tests=groups)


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
