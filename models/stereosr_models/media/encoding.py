"""Encodes results as PNG, JPEG or MPO, with a comment that can be read back."""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from stereosr_models.media.pictures import MP_ENTRIES, Picture

_JPEG_SIDE = 65500
_PNG_SIGNATURE, _PNG_FILTER_UP = b"\x89PNG\r\n\x1a\n", 2
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By the number of channels."""
_PNG_BAND_ROWS = 64
_MP_DISPARITY, _MP_REPRESENTATIVE = 0x020002, 1 << 29


def encode_png(picture: Picture, comment: str) -> bytes:
    """Written here, since Pillow cannot write 16-bit colour."""
    (height, width, channels), bits = picture.levels.shape, 8 * picture.levels.itemsize
    file = io.BytesIO()
    file.write(_PNG_SIGNATURE)
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBB3x", width, height, bits, _PNG_COLOUR_TYPES[channels]))
    PngImagePlugin.putchunk(file, b"tEXt", b"comment\0" + comment.encode())
    if picture.icc_profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile))
    for data in filter(None, _compressed_rows(picture.levels)):
        PngImagePlugin.putchunk(file, b"IDAT", data)
    PngImagePlugin.putchunk(file, b"IEND")
    return file.getvalue()


def _compressed_rows(levels: np.ndarray) -> Iterator[bytes]:
    """Each row as its difference from the row above, a band at a time so that the picture is never copied whole."""
    # On photos, stronger settings take several times as long for a slightly smaller file.
    compressor, above = zlib.compressobj(level=1, strategy=zlib.Z_RLE), np.zeros((1, levels[0].nbytes), np.uint8)
    for top in range(0, len(levels), _PNG_BAND_ROWS):
        band = np.ascontiguousarray(levels[top : top + _PNG_BAND_ROWS], levels.dtype.newbyteorder(">"))
        rows = band.reshape(len(band), -1).view(np.uint8)
        yield compressor.compress(np.insert(np.diff(rows, axis=0, prepend=above), 0, _PNG_FILTER_UP, axis=1).data)
        above = rows[-1:]
    yield compressor.flush()


def encode_jpeg(pictures: Sequence[Picture], comment: str) -> bytes:
    """A JPEG, or for two pictures an MPO. Neither holds alpha or 16 bits."""
    flat = [picture.converted(picture.is_grey, alpha=False, dtype=np.uint8) for picture in pictures]
    if max(flat[0].levels.shape) > _JPEG_SIDE:
        raise ValueError(f"JPEG cannot hold {flat[0].size} pixels; choose another form")
    first, *others = (Image.fromarray(p.levels[..., 0] if p.is_grey else p.levels) for p in flat)
    options = {"quality": 95, "subsampling": 0, "comment": comment, "icc_profile": flat[0].icc_profile}
    file = io.BytesIO()
    if not others:
        first.save(file, "JPEG", **options)
        return file.getvalue()
    first.save(file, "MPO", save_all=True, append_images=others, **options)
    return _marked_as_stereo(file.getvalue())


def _marked_as_stereo(mpo: bytes) -> bytes:
    """Pillow leaves the pictures' type undefined, which 3D viewers do not take for two eyes."""
    with Image.open(io.BytesIO(mpo)) as image:
        first_entry = struct.pack("<LLL", 0x030000, image.mpinfo[MP_ENTRIES][0]["Size"], 0)  # type: ignore[attr-defined]
    marked, start = bytearray(mpo), mpo.index(first_entry)
    struct.pack_into("<L", marked, start, _MP_DISPARITY | _MP_REPRESENTATIVE)
    struct.pack_into("<L", marked, start + 16, _MP_DISPARITY)
    return bytes(marked)


def read_comment(path: Path) -> str | None:
    """What `encode_png` or `encode_jpeg` noted in a file. Nothing is decoded, so any size will do."""
    with path.open("rb") as file:
        reader = PngImagePlugin.PngImageFile if file.peek(4).startswith(b"\x89PNG") else JpegImagePlugin.JpegImageFile
        try:
            comment = reader(file).info.get("comment")
        except (OSError, SyntaxError):
            return None
    return comment.decode(errors="replace") if isinstance(comment, bytes) else comment
