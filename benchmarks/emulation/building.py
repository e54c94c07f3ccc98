"""Builds the CUDA sources for the checks, and keeps the results."""

import hashlib
import os
import subprocess
from pathlib import Path

import filelock

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "csrc" / "cuda"


def compiler_command() -> list[str]:
    """The start of a command that compiles CUDA sources for the CPU."""
    includes = [f"-I{folder}" for folder in (SOURCES / "emulation", SOURCES, ROOT / "csrc")]
    return [os.environ.get("CXX", "c++"), "-std=c++20", "-fno-strict-aliasing", "-pthread", *includes, "-xc++"]


def cached_build(name: str, command: list[str], *extra_inputs: Path) -> Path:
    """The output of `command -o OUTPUT`, rebuilt when the compiler, command or sources change. Process-safe."""
    inputs = sorted(path for path in (*SOURCES.rglob("*"), *SOURCES.parent.glob("*.h")) if path.is_file())
    contents = [path.read_bytes() for path in (*inputs, *extra_inputs)]
    version = subprocess.run([command[0], "--version"], check=True, capture_output=True).stdout
    digest = hashlib.sha256(repr((command, version, contents)).encode()).hexdigest()[:16]
    folder = ROOT / "build" / "cuda-checks"
    folder.mkdir(parents=True, exist_ok=True)
    output, unfinished = folder / f"{digest}-{name}", folder / f"unfinished-{name}"
    with filelock.FileLock(folder / f"{name}.lock"):
        if not output.exists():
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(output)
    return output
