"""One run's options, its clock and its three output files."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Session:
    folder: Path
    rehearsal: bool
    cases: list[str]
    """Patterns for the benchmarks to keep."""
    peers: list[str]
    part: str = ""
    deadline: float = 0.0
    failures: list[str] = field(default_factory=list)

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def begin(self, part: str, seconds: float) -> None:
        self.part, self.deadline = part, time.monotonic() + seconds
        self.say(f"\n== {part}")

    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def say(self, text: str) -> None:
        print(text, flush=True)
        append(self.folder / "summary.txt", text)

    def record(self, step: str, text: str, failed: bool = False, **details: Any) -> None:
        """Written at once, so that an interrupted run keeps what it has."""
        self.say(f"FAILED {text}" if failed else text)
        entry = {"part": self.part, "step": step, "rehearsal": self.rehearsal, "failed": failed, **details}
        append(self.folder / "results.jsonl", json.dumps(entry))
        if failed:
            self.failures.append(f"{self.part}: {step}")


def append(path: Path, text: str) -> None:
    with path.open("a") as file:
        print(text, file=file)
