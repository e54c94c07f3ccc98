"""Lists the files under a folder, and says what it could not or would not list."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from stereosr_models.files import describe_error


class Listing(NamedTuple):
    files: list[Path]
    other_kinds: list[Path]
    complaints: list[str]


def list_files(folder: Path, suffixes: Collection[str], leave_out: Path | None = None) -> Listing:
    """In order. Hidden files and folders, such as macOS adds, are left out."""
    listing = Listing([], [], [])
    visited = set() if leave_out is None else {os.path.realpath(leave_out)} - {os.path.realpath(folder)}

    def complain(error: OSError) -> None:
        listing.complaints.append(describe_error(error))

    for parent, folders, names in os.walk(folder, onerror=complain, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        if folders:  # Only such a folder can lead back to itself.
            visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() not in suffixes:
                listing.other_kinds.append(path)
            elif os.path.isfile(path):
                listing.files.append(path)
            else:
                listing.complaints.append(f"{path} is a broken link, or no file that can be read")
    return listing
