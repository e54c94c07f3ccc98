"""Writes files so that no reader ever sees half of one."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Gives a path whose file takes the place of `path` once the block has ended without an error."""
    path = Path(os.path.realpath(path))  # A link stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, idle_seconds: float = 0) -> None:
    """Removes what a kill inside `atomic_path` leaves. A younger file may be another run's."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}.part"):
        with contextlib.suppress(FileNotFoundError):
            if not idle_seconds or time.time() - partial.stat().st_mtime > idle_seconds:
                partial.unlink()


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps other runs out of a folder. A kill frees it."""
    try:
        held = filelock.FileLock(folder / ".lock", blocking=False).acquire()
    except filelock.Timeout as error:
        raise ValueError(f"another run is using {folder}") from error
    with held:
        yield


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ValueError(f"cannot write to {existing}")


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
    target = Path(os.path.realpath(path))
    return (target.stat().st_dev, target.stat().st_ino) if target.exists() else None


def describe_error(error: BaseException) -> str:
    """An error as one line."""
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    return " ".join(text.split()) or type(error).__name__
