"""A pytest plugin that notes each test's outcome at once, so that a process which is stopped keeps what it found."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.card.session import append

FOLDER_VARIABLE = "STEREOSR_TEST_OUTCOMES"


class Outcome(NamedTuple):
    result: str
    """One of passed, failed and skipped."""
    details: str


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        entry = [report.nodeid, report.outcome, report.longreprtext]
        append(Path(os.environ[FOLDER_VARIABLE], str(os.getpid())), json.dumps(entry))


def read(folder: Path) -> dict[str, Outcome]:
    """By test. A failed teardown overrides a pass, and a line that was cut short is left out."""
    lines = [line for path in folder.iterdir() for line in path.read_text().split("\n")[:-1]]
    return {name: Outcome(*rest) for name, *rest in map(json.loads, lines)}
