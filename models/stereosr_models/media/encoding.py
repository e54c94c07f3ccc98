"""Encodes results as PNG, JPS or MPO, with their metadata and a comment."""

import io
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image, PngImagePlugin

from stereosr_models.media import picture_tags
from stereosr_models.media.picture_metadata import Chunks
from stereosr_models.media.pictures import Picture

_JPEG_SIDE = 65500
_JPEG_START, _APP1, _APP2, _APP3 = b"\xff\xd8", 0xFFE1, 0xFFE2, 0xFFE3
_PNG_FILTER_UP = 2
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By the number of channels."""
_PNG_BAND_ROWS = 64


def encode_png(picture: Picture, comment: str, tags: Chunks = ()) -> bytes:
    """Written here, since Pillow cannot write 16-bit colour."""
    (height, width, channels), bits = picture.levels.shape, 8 * picture.levels.itemsize
    file = io.BytesIO()
    file.write(picture_tags.PNG_SIGNATURE)
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBB3x", width, height, bits, _PNG_COLOUR_TYPES[channels]))
    PngImagePlugin.putchunk(file, b"tEXt", b"comment\0" + comment.encode())
    if picture.icc_profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.icc_profile))
    for kind, data in (*picture.metadata.colour, *picture.metadata.captions, *tags):
        PngImagePlugin.putchunk(file, kind, data)
    if picture.metadata.exif:
        PngImagePlugin.putchunk(file, b"eXIf", picture.metadata.exif_block(width, height).removeprefix(b"Exif\0\0"))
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


def check_jpeg_size(width: int, height: int) -> None:
    if max(width, height) > _JPEG_SIDE:
        raise ValueError(f"JPEG cannot hold {width}x{height} pixels, only {_JPEG_SIDE:,} a side; choose another form")


def encode_jps(picture: Picture, comment: str) -> bytes:
    """Of a picture with the right view on the left."""
    head, body = _jpeg(picture, comment)
    return head + _segment(_APP3, picture_tags.CROSSED_JPS) + body


def encode_mpo(left: Picture, right: Picture, comment: str) -> bytes:
    (head, body), (right_head, right_body) = _jpeg(left, comment), _jpeg(right, "")
    second = right_head + _segment(_APP2, picture_tags.mp_segment(2)) + right_body
    size = len(head) + len(_segment(_APP2, picture_tags.mp_segment(1))) + len(body)
    return head + _segment(_APP2, picture_tags.mp_segment(1, (size, len(second)), len(head) + 4)) + body + second


def _jpeg(picture: Picture, comment: str) -> tuple[bytes, bytes]:
    """An Exif JPEG, cut where a stereo tag belongs. It holds neither alpha nor 16 bits."""
    flat, (height, width, _) = picture.converted(picture.is_grey, alpha=False, dtype=np.uint8), picture.levels.shape
    check_jpeg_size(width, height)
    file, image = io.BytesIO(), Image.fromarray(flat.levels[..., 0] if flat.is_grey else flat.levels)
    image.save(file, "JPEG", quality=95, subsampling=0, comment=comment, icc_profile=flat.icc_profile)
    data = file.getvalue()
    # Exif takes the place of Pillow's JFIF segment, since each must come first.
    head = _JPEG_START + _segment(_APP1, picture.metadata.exif_block(width, height, for_jpeg=True))
    return head, data[4 + int.from_bytes(data[4:6]) :]


def _segment(marker: int, data: bytes) -> bytes:
    return struct.pack(">HH", marker, len(data) + 2) + data
