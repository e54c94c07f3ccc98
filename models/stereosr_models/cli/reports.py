"""Writes a command's report to a path that the user gave: a file, a pipe or a device."""

import os
import sys
from pathlib import Path

from stereosr_models import stamps
from stereosr_models.files import atomic_write, check_writable

STAMP = stamps.Stamp(stamps.short_hash("report"))
_STANDARD_OUTPUT = 1


def is_standard_output(path: Path) -> bool:
    """Also where the shell has sent that to a file."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(_STANDARD_OUTPUT))


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def check(path: Path, overwrite: bool) -> None:
    if not (is_standard_output(path) or _is_stream(path)):
        stamps.check_replaceable(path, STAMP.source, overwrite)
        check_writable(path.parent)


def write(path: Path, contents: bytes) -> None:
    """`contents` should hold `STAMP.comment`, by which a later run knows the report."""
    stamps.seal(data := bytearray(contents), STAMP)
    if is_standard_output(path):
        sys.stdout.flush()
        with open(_STANDARD_OUTPUT, "wb", closefd=False) as output:
            output.write(data)
    elif _is_stream(path):
        path.write_bytes(data)
    else:
        with atomic_write(path) as file:
            file.write(data)
