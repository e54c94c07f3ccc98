"""Each kind of picture file comes through `upscale` whole."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageCms, ImageOps

import stereosr_models as sm
from stereosr_models.files import atomic_write
from stereosr_models.media.encoding import encode_png
from stereosr_models.media.pictures import Picture, read_picture, read_size
from tests.support.scenes import bilinear_network, pixels, save, texture

RGBA = np.dstack([texture(6, 10), texture(6, 10, 1)[..., 0]])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def enlarged(path):
    (outcome,) = sm.upscale(path, path, output=path.parent / "out", weights=bilinear_network(), repair=False)
    return outcome.outputs[0]


def assert_enlarges(result, levels):
    planes = torch.from_numpy(np.atleast_3d(levels).astype(np.float64)).permute(2, 0, 1)[None]
    colours = 1 if planes.shape[1] < 3 else 3
    parts = [F.interpolate(planes[:, :colours], scale_factor=2, mode="bilinear")]
    if planes.shape[1] > colours:
        parts.append(F.interpolate(planes[:, colours:], scale_factor=2, mode="bicubic"))
    expected = torch.cat(parts, 1)[0].permute(1, 2, 0).clamp(0, np.iinfo(levels.dtype).max).numpy()
    assert result.dtype == levels.dtype
    np.testing.assert_allclose(np.atleast_3d(result), expected, atol=0.55, rtol=0)


@pytest.mark.parametrize(
    ("mode", "suffix", "written"),
    [
        ("RGB", "png", "RGB"),
        ("RGB", "bmp", "RGB"),
        ("RGBA", "png", "RGBA"),
        ("L", "png", "L"),
        ("LA", "png", "LA"),
        ("1", "png", "L"),
        ("P", "png", "RGBA"),
        ("CMYK", "tiff", "RGB"),
    ],
)
def test_modes(tmp_path, mode, suffix, written):
    image = Image.fromarray(RGBA).convert(mode)
    image.save(tmp_path / f"in.{suffix}")
    assert_enlarges(pixels(enlarged(tmp_path / f"in.{suffix}")), np.array(image.convert(written)))


def deep(channels):
    return np.random.default_rng(0).integers(0, 65536, (6, 10, channels), dtype=np.uint16)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bit_png(tmp_path, channels):
    imagecodecs = pytest.importorskip("imagecodecs")
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(deep(channels)))
    assert_enlarges(imagecodecs.png_decode(enlarged(tmp_path / "in.png").read_bytes()), deep(channels))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (64, 3, 2), (150, 200, 3), (65, 1, 4)])
def test_libpng_reads_back_what_we_write(shape, dtype):
    imagecodecs = pytest.importorskip("imagecodecs")
    levels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape, dtype)[::-1, ::-1]
    found = imagecodecs.png_decode(encode_png(Picture(levels), "comment"))
    np.testing.assert_array_equal(np.atleast_3d(found), levels, strict=True)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"byteorder": ">"}, {"planarconfig": "separate"}])
def test_sixteen_bit_tiff_with_rotation(tmp_path, options):
    pytest.importorskip("imagecodecs")
    levels = np.moveaxis(deep(3), 2, 0) if "planarconfig" in options else deep(3)
    tifffile.imwrite(tmp_path / "in.tif", levels, photometric="rgb", extratags=[(274, "H", 1, 6)], **options)
    assert np.array_equal(read_picture(tmp_path / "in.tif").levels, np.rot90(deep(3), -1))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_rotation_is_applied_and_the_profile_kept(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = pixels(save(RGBA[..., :3], tmp_path / f"plain.{suffix}"))
    with Image.open(enlarged(save(RGBA[..., :3], tmp_path / f"in.{suffix}", exif=exif, icc_profile=PROFILE))) as result:
        assert result.info["icc_profile"] == PROFILE
        assert not result.getexif()
        assert_enlarges(np.array(result), np.rot90(upright, -1))


def test_floats_of_unknown_range_are_refused(tmp_path):
    Image.new("F", (2, 2), 0.5).save(tmp_path / "in.tiff")
    with pytest.raises(ValueError, match="unknown range"):
        read_picture(tmp_path / "in.tiff")


@pytest.mark.parametrize("size", [(5000, 5000), (9000, 9000), (100_000, 100_000)])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, size):
    """The file holds no pixels, so decoding it would give another error."""
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + file.getvalue()[24:29]
    data = file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    (tmp_path / "in.png").write_bytes(data)
    with pytest.raises(ValueError, match="limit of"):
        read_picture(tmp_path / "in.png")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_bytes(b"old")

    def fail():
        with atomic_write(tmp_path / "a") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(texture(6, 10), tmp_path / f"a.{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(read_picture(path).levels, expected)
    assert read_size(path) == expected.shape[:2]


def test_a_mistyped_exif_tag_does_not_matter(tmp_path):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    path = save(texture(6, 10), tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert read_picture(path).size == "6x10"


def test_cmyk_with_an_rgb_profile(tmp_path):
    image = Image.fromarray(texture(6, 10)).convert("CMYK")
    image.save(tmp_path / "a.tiff", icc_profile=PROFILE)
    assert np.array_equal(read_picture(tmp_path / "a.tiff").levels, image.convert("RGB"))


def test_a_deep_ppm_is_not_cut_to_8_bits(tmp_path):
    assert np.array_equal(read_picture(save(texture(6, 10), tmp_path / "a.ppm")).levels, texture(6, 10))
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535 " + bytes(6))
    with pytest.raises(ValueError, match="16-bit PPM"):
        read_picture(tmp_path / "a.ppm")
