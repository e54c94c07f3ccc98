"""What a picture file says besides its pixels: dates, camera data, captions and colour tags."""

import contextlib
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import IFD, Base

from stereosr_models.media.picture_tags import png_chunks

Chunks = tuple[tuple[bytes, bytes], ...]

_MAIN_TAGS = (
    *(Base.ImageDescription, Base.Make, Base.Model, Base.Software, Base.DateTime, Base.Artist, Base.Copyright),
    *(Base.WhitePoint, Base.PrimaryChromaticities, Base.Rating, *range(Base.XPTitle, Base.XPSubject + 1)),
)
"""The rest of the main directory describes how the old pixels were stored."""
_STALE_TAGS = (
    *(Base.SubjectLocation, 0x9214, Base.FocalPlaneXResolution, Base.FocalPlaneYResolution),
    *(Base.CompressedBitsPerPixel, IFD.Interop),
)
"""Measured in the old pixels (0x9214 is the subject's area), or an offset into the old file."""
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_CAPTIONS = (b"Title", b"Author", b"Description", b"Copyright", b"Creation Time", b"Disclaimer", b"Source")
_ADOBE_RGB = (
    (b"gAMA", struct.pack(">I", 45471)),
    (b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)),
)
_SRGB_PRIMARIES = (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
_JPEG_SEGMENT = 65533


class Metadata(NamedTuple):
    exif: Mapping[int, Any] = {}
    """Tags by number, with a dictionary for each directory below."""
    colour: Chunks = ()
    """As PNG chunks, whatever the source."""
    captions: Chunks = ()
    turned: bool = False
    """Whether the pixels were turned or mirrored on reading."""
    left_out: tuple[str, ...] = ()
    """What the file holds that no result will."""

    @property
    def needs_png_colour(self) -> bool:
        """Whether its colour tags say something other than sRGB, which Exif does not say too."""
        chunks = dict(self.colour)
        if b"cICP" in chunks:
            return not _is_srgb(*chunks[b"cICP"][:2])
        if b"sRGB" in chunks or _is_adobe_rgb(self.exif):
            return False
        found = chunks.get(b"gAMA", (45455).to_bytes(4)) + chunks.get(b"cHRM", struct.pack(">8I", *_SRGB_PRIMARIES))
        usual = enumerate((45455, *_SRGB_PRIMARIES))
        return any(abs(int.from_bytes(found[4 * i : 4 * i + 4]) - value) > 500 for i, value in usual)

    def exif_block(self, width: int, height: int, for_jpeg: bool = False) -> bytes:
        """For an upright picture of this size."""
        exif, sizes = Image.Exif(), {Base.ExifImageWidth: width, Base.ExifImageHeight: height}
        exif.update({**self.exif, IFD.Exif: {Base.ExifVersion: b"0230", **self.exif.get(IFD.Exif, {}), **sizes}})
        block = exif.tobytes()
        return Metadata().exif_block(width, height) if for_jpeg and len(block) > _JPEG_SEGMENT else block

    @property
    def exif_fits_jpeg(self) -> bool:
        return len(self.exif_block(1 << 15, 1 << 15)) <= _JPEG_SEGMENT


def read_metadata(path: Path, exif: Image.Exif, info: Mapping[Any, Any]) -> Metadata:
    """`exif` and `info` are Pillow's, of a file that is still open."""
    left_out: list[str] = []
    with warnings.catch_warnings(action="ignore"):
        tags = _exif_tags(exif, left_out)
    if info.get("xmp") or Base.XMLPacket in exif:
        left_out.append("XMP data")
    if 0x0404 in info.get("photoshop", ()) or Base.IPTCNAA in exif:
        left_out.append("IPTC data")
    chunks = list(png_chunks(path, (*_COLOUR_CHUNKS, b"tEXt", b"zTXt", b"iTXt"), end=b"IEND"))
    colour = tuple(chunk for chunk in chunks if chunk[0] in _COLOUR_CHUNKS)
    if not colour and not info.get("icc_profile"):
        colour = _ADOBE_RGB if _is_adobe_rgb(tags) else _avif_colour(path)
    captions = tuple(chunk for chunk in chunks if chunk[1].partition(b"\0")[0] in _CAPTIONS)
    return Metadata(tags, colour, captions, exif.get(Base.Orientation) in range(2, 9), tuple(left_out))


def _exif_tags(exif: Image.Exif, left_out: list[str]) -> dict[int, Any]:
    def writable(group: int | None, tags: Mapping[int, Any]) -> dict[int, Any]:
        kept = {}
        for tag, value in tags.items():
            try:
                directory = TiffImagePlugin.ImageFileDirectory_v2(group=group)
                # Pillow reads text as Latin-1, and would write question marks.
                directory[tag] = value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value
                directory.tobytes()
                kept[tag] = directory[tag]
            except Exception:  # Mistyped tags raise all kinds.
                left_out.append("damaged Exif tags")
        return kept

    def below(group: int) -> dict[int, Any]:
        with contextlib.suppress(Exception):
            return writable(group, {tag: value for tag, value in exif.get_ifd(group).items() if tag not in _STALE_TAGS})
        return {}

    def filled(directories: dict[int, dict[int, Any]]) -> dict[int, Any]:
        return {group: tags for group, tags in directories.items() if tags}

    camera = below(IFD.Exif) | filled({IFD.Interop: below(IFD.Interop)})
    main = writable(None, {tag: exif[tag] for tag in _MAIN_TAGS if tag in exif})
    return main | filled({IFD.Exif: camera, IFD.GPSInfo: below(IFD.GPSInfo)})


def _is_adobe_rgb(tags: Mapping[int, Any]) -> bool:
    """Cameras say so with no profile."""
    camera = tags.get(IFD.Exif, {})
    space = camera.get(Base.ColorSpace)
    return space == 2 or (space != 1 and camera.get(IFD.Interop, {}).get(1) == "R03")


def _is_srgb(primaries: int = 2, transfer: int = 2) -> bool:
    """By H.273 codes, of which 2 is unspecified."""
    return primaries in (1, 2) and transfer in (2, 13)


def avif_properties(path: Path) -> bytes:
    """The boxes that state an AVIF's depth and colour, which Pillow does not tell. Empty for other formats."""
    with path.open("rb") as file:
        data = file.read() if file.read(8)[4:] == b"ftyp" else b""
    start = data.find(b"ipco")
    return data[start : start + int.from_bytes(data[start - 4 : start])] if start >= 4 else b""


def _avif_colour(path: Path) -> Chunks:
    codes = avif_properties(path).partition(b"colrnclx")[2][1:4:2]
    if _is_srgb(*codes):
        return ()
    return ((b"cICP", bytes([1 if codes[0] == 2 else codes[0], 13 if codes[1] == 2 else codes[1], 0, 1])),)
