"""The comment in each result, which tells what it was made from and whether it has been touched since."""

import hashlib
import mmap
import re
import zlib
from pathlib import Path
from typing import NamedTuple

_STAMP = re.compile(rb"stereosr ([0-9a-f]{24}) ([0-9a-f]{24}) ([0-9a-f]{24})")
_DIGITS = 24
_BLANK = "0" * _DIGITS
_PNG_CHECKSUM_BYTES = 4


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:_DIGITS]


class Stamp(NamedTuple):
    source: str
    settings: str = _BLANK

    @classmethod
    def of_comment(cls, comment: str) -> "Stamp":
        return cls(*comment.split()[1:3])

    @property
    def comment(self) -> str:
        """What a writer stores. `seal` then fills in the last field."""
        return f"stereosr {self.source} {self.settings} {_BLANK}"


def _is_png(data: bytearray | mmap.mmap) -> bool:
    return data[:4] == b"\x89PNG"


def _file_hash(data: bytearray | mmap.mmap, field: slice) -> bytes:
    """Of all bytes but the field that holds it, and the checksum that follows that in a PNG."""
    with memoryview(data) as view:
        digest = hashlib.sha256(view[: field.start])
        digest.update(view[field.stop + _PNG_CHECKSUM_BYTES * _is_png(data) :])
    return digest.hexdigest()[:_DIGITS].encode()


def seal(data: bytearray | mmap.mmap, written: Stamp, final: Stamp | None = None) -> None:
    """Puts the file's own hash into its comment. A format that holds no comment is left as it is."""
    comment = (final or written).comment.encode()
    if (start := data.find(written.comment.encode())) < 0:
        return
    stop = start + len(comment)
    data[start:stop] = comment
    field = slice(stop - _DIGITS, stop)
    data[field] = _file_hash(data, field)
    if _is_png(data):
        chunk = data[data.rfind(b"tEXt", 0, start) : stop]
        data[stop : stop + _PNG_CHECKSUM_BYTES] = zlib.crc32(chunk).to_bytes(_PNG_CHECKSUM_BYTES)


def seal_file(path: Path, written: Stamp, final: Stamp) -> None:
    with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as data:
        seal(data, written, final)


def untouched_stamp(path: Path) -> Stamp | None:
    """The stamp of a result that is still as it was written, or None for any other file."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (match := _STAMP.search(data)) and match[3] == _file_hash(data, slice(*match.span(3))):
            return Stamp(match[1].decode(), match[2].decode())
    return None


def check_replaceable(path: Path, source: str, overwrite: bool) -> Stamp | None:
    """Raises unless writing a result of `source` to `path` loses nothing. Gives the stamp of what is there."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} exists and is not a file; choose another output")
    if not (path.exists() and path.stat().st_size):
        return None
    found = untouched_stamp(path)
    if not overwrite and (found is None or found.source != source):
        cause = "is the result of another input" if found else "exists and is not an untouched earlier result"
        raise ValueError(f"{path} {cause}; choose another output, or replace it with --overwrite")
    return found
