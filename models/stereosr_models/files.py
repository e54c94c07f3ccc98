"""Writes files so that no reader ever sees half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Gives a path whose file takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Removes what a kill inside `atomic_path` leaves."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.part"):
        partial.unlink()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("xb") as file:
        yield file


class Inputs:
    """Files that must not be overwritten, under whatever name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = {_identity(name) for path in paths for name in (path, Path(os.path.expanduser(path)))} - {
            None
        }

    def check_output(self, path: Path) -> None:
        if _identity(path) in self._identities:
            raise ValueError(f"{path} is an input and would be overwritten; choose another output")


def _identity(path: Path) -> tuple[int, int] | None:
    # Resolved first: `new/../picture.png` names an input even while `new` does not exist.
    target = path.resolve()
    return (target.stat().st_dev, target.stat().st_ino) if target.exists() else None


def describe_error(error: BaseException) -> str:
    """An error as one line."""
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    return " ".join(text.split()) or type(error).__name__
