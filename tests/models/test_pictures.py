import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from stereosr_models.files import atomic_write
from stereosr_models.pictures import read_picture, to_image, write_png

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 4), dtype=np.uint8)


@pytest.mark.parametrize(
    ("mode", "suffix", "written"),
    [
        ("RGB", "png", "RGB"),
        ("RGBA", "png", "RGBA"),
        ("L", "png", "L"),
        ("LA", "png", "LA"),
        ("1", "png", "L"),
        ("P", "png", "RGBA"),
        ("CMYK", "tiff", "RGB"),
    ],
)
def test_modes_come_through(tmp_path, mode, suffix, written):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / f"in.{suffix}")
    result = to_image(read_picture(tmp_path / f"in.{suffix}"))
    assert result.mode == written
    assert result.tobytes() == image.convert(written).tobytes()


def test_sixteen_bit_grey_and_its_profile_are_kept(tmp_path):
    levels = np.array([[0, 255, 256], [30001, 65534, 65535]], dtype=np.uint16)
    Image.fromarray(levels).save(tmp_path / "in.png", icc_profile=b"profile")
    picture = read_picture(tmp_path / "in.png")
    assert torch.allclose(picture.rgb[1], torch.from_numpy(levels / 65535).float())
    write_png(to_image(picture), tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as written:
        assert np.array_equal(written, levels)
        assert written.info["icc_profile"] == b"profile"


def test_sixteen_bit_colour_is_reduced_with_a_warning(tmp_path):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 0, 0x8080, 0xFFFF)),
        b"IEND",
    ]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    with pytest.warns(UserWarning, match="16 bits"):
        picture = read_picture(tmp_path / "in.png")
    assert torch.allclose(picture.rgb.flatten(), torch.tensor([0, 128 / 255, 1]))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(tmp_path / "in.png", exif=exif)
    assert np.array_equal(to_image(read_picture(tmp_path / "in.png")), np.rot90(PIXELS, -1))


def test_floats_of_unknown_range_are_refused(tmp_path):
    Image.new("F", (2, 2), 0.5).save(tmp_path / "in.tiff")
    with pytest.raises(ValueError, match="unknown range"):
        read_picture(tmp_path / "in.tiff")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")

    def write():
        with atomic_write(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
