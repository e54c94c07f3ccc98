"""The few parts of containers that PyAV cannot read or write."""

import contextlib
import mmap
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

Data = bytes | mmap.mmap
Part = tuple[bytes, int, int, int]
"""A box or element: its kind, start, content's start and end."""

ROOM = " " * 32
"""Ends the title of a Matroska track, so that `set_display_shape` moves nothing else in the file."""

_TO_SAMPLE_ENTRY = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
_VIDEO_ENTRIES = (b"avc1", b"avc3", b"hvc1", b"hev1", b"vp09", b"av01", b"mp4v")
_FIELDS = {b"stsd": 8, **dict.fromkeys(_VIDEO_ENTRIES, 78)}
"""The bytes before a box's children."""
_SEGMENT, _TRACKS, _TRACK, _NAME, _VIDEO, _VOID = (
    b"\x18\x53\x80\x67",
    b"\x16\x54\xae\x6b",
    b"\xae",
    b"Sn",
    b"\xe0",
    b"\xec",
)
_DISPLAY_WIDTH, _DISPLAY_HEIGHT, _DISPLAY_UNIT = b"\x54\xb0", b"\x54\xba", b"\x54\xb2"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def box(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(content), kind) + content


def _boxes(data: Data, start: int, end: int) -> Iterator[Part]:
    while start + 8 <= min(end, len(data)):
        (size, kind), content = struct.unpack_from(">I4s", data, start), start + 8
        if size == 1:
            size, content = int.from_bytes(data[content : content + 8]), content + 8
        if size < 8:
            return
        yield kind, start, content + _FIELDS.get(kind, 0), start + size
        start += size


def read_projection(path: Path) -> bytes:
    """An MP4's `sv3d` box, if any. FFmpeg passes over the meshes that VR180 cameras write there."""
    with _mapped(path) as data:
        spans = [(0, len(data))]
        for kinds in (*((kind,) for kind in _TO_SAMPLE_ENTRY), _VIDEO_ENTRIES, (b"sv3d",)):
            spans = [(at, end) for span in spans for kind, _, at, end in _boxes(data, *span) if kind in kinds]
        return box(b"sv3d", data[slice(*spans[0])]) if spans else b""


def add_boxes(path: Path, boxes: bytes) -> None:
    """Adds to each video track of an MP4 that FFmpeg wrote. Its `moov` comes last, so no frame moves."""

    def rebuilt(data: Data, start: int, end: int) -> Iterator[bytes]:
        for kind, first, content, last in _boxes(data, start, end):
            if kind in _TO_SAMPLE_ENTRY:
                yield box(kind, data[first + 8 : content] + b"".join(rebuilt(data, content, last)))
            elif kind in _VIDEO_ENTRIES:  # QuickTime may end the children with four zeros.
                yield box(kind, data[first + 8 : content] + b"".join(rebuilt(data, content, last)) + boxes)
            else:
                yield data[first:last]

    with _mapped(path) as data:
        *_, (_, start, _, end) = _boxes(data, 0, len(data))
        moov = b"".join(rebuilt(data, start, end))
    with path.open("rb+") as file:
        file.seek(start)
        file.write(moov)
        file.truncate()


def _element(kind: bytes, content: bytes, width: int = 2) -> bytes:
    return kind + (1 << 7 * width | len(content)).to_bytes(width) + content


def _elements(data: Data, start: int, end: int) -> Iterator[Part]:
    while start < min(end, len(data)) and (at := start + 9 - data[start].bit_length()) < len(data):
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width]) & unknown
        stop = at + width + (0 if size == unknown else size)  # Live recordings leave sizes open: step inside.
        yield data[start:at], start, at + width, stop
        start = stop


def set_display_shape(path: Path, shape: Fraction) -> None:
    """Sets the shape at which players show the first track of a Matroska file, whose title ends with `ROOM`."""
    shape = shape.limit_denominator(10_000)
    with _mapped(path) as data:
        start, end, track = 0, len(data), b""
        for wanted in (_SEGMENT, _TRACKS, _TRACK):
            start, end = next((at, stop) for kind, _, at, stop in _elements(data, start, end) if kind == wanted)
        for kind, first, content, last in _elements(data, start, end):
            if kind == _VIDEO:
                # The unit 3 is a ratio.
                display = {_DISPLAY_WIDTH: shape.numerator, _DISPLAY_HEIGHT: shape.denominator, _DISPLAY_UNIT: 3}
                kept = [data[at:stop] for child, at, _, stop in _elements(data, content, last) if child not in display]
                track += _element(kind, b"".join(kept + [_element(k, v.to_bytes(4), 1) for k, v in display.items()]))
            elif kind != _NAME:
                track += data[first:last]
            elif title := data[content : last - len(ROOM)]:
                track += _element(kind, title, content - first - len(kind))
    with path.open("rb+") as file:
        file.seek(start)
        file.write(track + _element(_VOID, bytes(end - start - len(track) - 3)))


def stated_size(path: Path, demuxer: str) -> int:
    """How many bytes the file's own structure calls for, or 0. FFmpeg takes an early end for the true one."""
    with _mapped(path) as data:
        if demuxer.startswith("mov"):
            ends = (end for kind, _, _, end in _boxes(data, 0, len(data)) if kind in (b"moov", b"moof", b"mdat"))
            return max(ends, default=0)
        if demuxer.startswith("matroska"):
            end = 0
            for kind, _, content, end in _elements(data, 0, len(data)):
                if kind == _SEGMENT and end > content:
                    break
            return end
        if demuxer == "avi":
            end = 0
            while data[end : end + 4] == b"RIFF" and (size := data[end + 4 : end + 8]) != b"\xff" * 4:
                end += 8 + int.from_bytes(size, "little")
            return end
        if demuxer == "asf" and (at := data.find(_ASF_PROPERTIES, 0, 1 << 20)) >= 0:
            return int.from_bytes(data[at + 40 : at + 48], "little")
        if demuxer == "mpeg" and (end := data.rfind(b"\0\0\1\xba")) >= 0:
            # The last pack's header, of MPEG-2 or MPEG-1, and then its packets.
            end += 14 + (data[end + 13] & 7) if end + 14 <= len(data) and data[end + 4] >> 6 else 12
            while data[end : end + 3] == b"\0\0\1" and data[end + 3 : end + 4] > b"\xba":
                end += 6 + int.from_bytes(data[end + 4 : end + 6])
            return end
        if demuxer == "mpegts":
            for first, step in ((0, 188), (4, 192)):
                if set(data[first : 20 * step : step]) == {0x47}:
                    return len(data) + -len(data) % step
    return 0
