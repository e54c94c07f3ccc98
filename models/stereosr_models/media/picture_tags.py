"""Reads and writes the stereo tags of pictures: PNG's sTER, the JPS descriptor and MPO viewpoints."""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, TiffImagePlugin

from stereosr_models.media.packing import SEPARATE, Packing

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_JPS = b"_JPSJPS_"
_JPS_STEREO, _JPS_SIDE_BY_SIDE = 1, 2
_JPS_HALF_HEIGHT, _JPS_HALF_WIDTH, _JPS_LEFT_FIRST = 1, 2, 4
_JPS_LAYOUTS = {_JPS_SIDE_BY_SIDE: ("side-by-side", _JPS_HALF_WIDTH), 3: ("over-under", _JPS_HALF_HEIGHT)}
_JPS_UNREAD = {1: "interleaved rows", 4: "an anaglyph"}
CROSSED_JPS = _JPS + struct.pack(">H4BH", 4, 0, 0, _JPS_SIDE_BY_SIDE, _JPS_STEREO, 0)
"""The APP3 segment of a full-size picture with the right view on the left."""

_MP_VERSION, _MP_COUNT, _MP_ENTRIES = 0xB000, 0xB001, 0xB002
_MP_VIEWPOINT, _MP_BASE_VIEWPOINT, _MP_CONVERGENCE, _MP_BASELINE = 0xB101, 0xB204, 0xB205, 0xB206
_MP_DISPARITY, _MP_REPRESENTATIVE = 0x020002, 1 << 29
_MAP_MARKS = re.compile(rb"iso:ts:21496|hdr-gain-map|hdrgm:|HDRGainMap|AuxiliaryImageType|/depthmap/")


def stated_packing(path: Path) -> Packing | None:
    """From the headers alone. None also for a file that cannot be read, whose job will say why."""
    with contextlib.suppress(Exception), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if (mode := _ster(path)) is not None:
            return Packing("side-by-side", right_first=mode == 0)
        image = JpegImagePlugin.jpeg_factory(file)
        try:
            packing = jps_packing(image)
        except ValueError:  # Left to the suffix, it would be split. `read_eyes` refuses it by name.
            return Packing(SEPARATE)
        return Packing(SEPARATE) if len(view_frames(image)) > 1 else packing
    return None


def png_chunks(path: Path, kinds: tuple[bytes, ...], end: bytes = b"IDAT") -> Iterator[tuple[bytes, bytes]]:
    """The chunks of these kinds before `end`; none if the file is no PNG."""
    with path.open("rb") as file:
        if file.read(8) != PNG_SIGNATURE:
            return
        while len(head := file.read(8)) == 8 and head[4:] != end:
            length, start = int.from_bytes(head[:4]), file.tell()
            if head[4:] in kinds:
                yield head[4:], file.read(length)
            file.seek(start + length + 4)


def _ster(path: Path) -> int | None:
    return next((data[0] for _, data in png_chunks(path, (b"sTER",)) if data in (b"\0", b"\1")), None)


def has_ster(path: Path) -> bool:
    return _ster(path) is not None


def without_ster_padding(levels: np.ndarray) -> np.ndarray:
    """sTER starts the second view at a multiple of 8 columns."""
    padding = -levels.shape[1] % 16
    if padding > 7:  # No padded picture has this width, so its writer did not pad.
        return levels
    view = (levels.shape[1] - padding) // 2
    return np.delete(levels, np.s_[view : view + padding], 1)


def with_ster_padding(levels: np.ndarray) -> np.ndarray:
    view = levels.shape[1] // 2
    return np.insert(levels, [view] * (-view % 8), 0, 1)


def _segments(image: Image.Image, start: bytes) -> list[bytes]:
    return [data[len(start) :] for _, data in getattr(image, "applist", ()) if data.startswith(start)]


def jps_packing(image: Image.Image) -> Packing | None:
    """Raises for a descriptor whose views cannot be split."""
    if not (found := [data for data in _segments(image, _JPS) if len(data) >= 6]):
        return None
    flags, code, kind = found[0][3:6]
    if kind != _JPS_STEREO:
        raise ValueError("its JPS descriptor says that it holds one view")
    if code not in _JPS_LAYOUTS:
        raise ValueError(f"its JPS descriptor states {_JPS_UNREAD.get(code, f'layout {code}')}, which is not supported")
    (layout, squeeze), halves = _JPS_LAYOUTS[code], flags & (_JPS_HALF_HEIGHT | _JPS_HALF_WIDTH)
    if halves not in (0, squeeze, _JPS_HALF_HEIGHT | _JPS_HALF_WIDTH):  # Halved both ways, a view keeps its shape.
        raise ValueError(f"its JPS descriptor states {layout} views halved the other way, which is not supported")
    return Packing(f"half-{layout}" if halves == squeeze else layout, right_first=not flags & _JPS_LEFT_FIRST)


def view_frames(image: Image.Image) -> list[int]:
    """The frames of a multi-picture JPEG that are views, from left to right."""
    stated, unstated, form = [], [], (image.size, image.mode)
    for frame, entry in enumerate(getattr(image, "mpinfo", {}).get(_MP_ENTRIES, ())):
        kind = entry["Attribute"]["MPType"]
        if "Thumbnail" in kind or "Panorama" in kind:  # Editors cut previews off and leave their entries.
            continue
        image.seek(frame)
        # Phones store depth maps and gain maps in the same way, some at full size.
        is_map = frame > 0 and any(map(_MAP_MARKS.search, _segments(image, b"")))
        if "Multi-Frame" in kind:
            stated.append((_viewpoint(image) or frame + 1, frame))
        if (image.size, image.mode) == form and not is_map:
            unstated.append(frame)
    return [frame for _, frame in sorted(stated)] if len(stated) > 1 else unstated


def _viewpoint(image: Image.Image) -> int | None:
    for data in _segments(image, b"MPF\0"):
        file, directory = io.BytesIO(data), TiffImagePlugin.ImageFileDirectory_v2(data[:8])
        for _ in range(2):  # In the first picture, the index comes before the attributes.
            file.seek(directory.next)
            directory.load(file)
            if _MP_VIEWPOINT in directory or not directory.next:
                return directory.get(_MP_VIEWPOINT)
    return None


def mp_segment(viewpoint: int, sizes: tuple[int, int] = (0, 0), start: int = 0) -> bytes:
    """The APP2 segment of an eye. The first one's lists both pictures' `sizes`, and lies at `start` in the file.

    Pillow would write it for one picture only, with no viewpoint.
    """

    def directory(fields: list[Any], following: int) -> bytes:
        packed = b"".join(struct.pack(">HHLL", *field) for field in fields)
        return struct.pack(">H", len(fields)) + packed + struct.pack(">L", following)

    data, version = b"MM\0*\0\0\0\x08", (_MP_VERSION, 7, 4, int.from_bytes(b"0100"))
    if viewpoint == 1:
        entries = len(data) + 6 + 3 * 12
        data += directory([version, (_MP_COUNT, 4, 1, 2), (_MP_ENTRIES, 7, 32, entries)], entries + 32)
        data += struct.pack(">LLL4x", _MP_DISPARITY | _MP_REPRESENTATIVE, sizes[0], 0)
        data += struct.pack(">LLL4x", _MP_DISPARITY, sizes[1], max(sizes[0] - start - 4, 0))
    unknown = len(data) + 6 + 5 * 12  # Where two ratios follow, with all bits set.
    fields = [version, (_MP_VIEWPOINT, 4, 1, viewpoint), (_MP_BASE_VIEWPOINT, 4, 1, 1)]
    fields += [(_MP_CONVERGENCE, 10, 1, unknown), (_MP_BASELINE, 5, 1, unknown + 8)]
    return b"MPF\0" + data + directory(fields, 0) + b"\xff" * 16
