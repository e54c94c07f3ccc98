"""Reads picture files into arrays."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageCms

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".avif", ".gif", ".ppm", ".pgm", ".pnm")
MAX_PIXELS, MAX_WIDTH = 1 << 24, 8192
"""Of one view. Attention's time grows with the square of the width."""

_TURNS = {2: (0, (1,)), 3: (0, (0, 1)), 4: (0, (0,)), 5: (1, ()), 6: (1, (1,)), 7: (1, (0, 1)), 8: (1, (0,))}
"""By EXIF orientation: the axis that becomes the first, and then the axes to reverse."""
MP_ENTRIES = 0xB002


@dataclass(frozen=True)
class Picture:
    """`levels` is H x W x C, uint8 or uint16: grey (C = 1) or RGB (3), each with or without alpha (2, 4)."""

    levels: np.ndarray
    icc_profile: bytes | None = None

    @property
    def size(self) -> str:
        return f"{self.levels.shape[1]}x{self.levels.shape[0]}"

    @property
    def is_grey(self) -> bool:
        return self.levels.shape[2] < 3

    @property
    def has_alpha(self) -> bool:
        return self.levels.shape[2] % 2 == 0

    def with_levels(self, levels: np.ndarray) -> "Picture":
        return replace(self, levels=levels)

    def converted(self, grey: bool, alpha: bool, dtype: np.dtype | type) -> "Picture":
        """With other channels or depth. Colour is never made grey, and alpha is dropped or opaque."""
        levels, top = self.levels, np.iinfo(dtype).max
        if levels.dtype != dtype:
            levels = (levels * np.float32(top / np.iinfo(levels.dtype).max) + 0.5).astype(dtype)
        if (grey, alpha) == (self.is_grey, self.has_alpha):
            return self.with_levels(levels)
        planes = [levels[..., :1]] * (1 if grey else 3) if self.is_grey else [levels[..., :3]]
        if alpha:
            planes.append(levels[..., -1:] if self.has_alpha else np.full_like(levels[..., :1], top))
        # A grey profile cannot describe RGB.
        return Picture(np.concatenate(planes, 2), self.icc_profile if grey == self.is_grey else None)

    def rgb8(self) -> np.ndarray:
        return self.converted(grey=False, alpha=False, dtype=np.uint8).levels


def check_size(width: int, height: int, grid: tuple[int, int] = (1, 1)) -> None:
    """`grid` is how many views lie across and down."""
    if width * height > MAX_PIXELS * grid[0] * grid[1] or width > MAX_WIDTH * grid[0]:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels, and {MAX_WIDTH} across, a view")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            with Image.open(file) as image:
                if _is_deep(image) and not importlib.util.find_spec("imagecodecs"):
                    raise ValueError("16-bit colour needs the imagecodecs package: pip install imagecodecs")
                yield image
        except Image.UnidentifiedImageError as error:
            raise ValueError(f"{path} is not a picture in a known format") from error
        except Exception as error:  # Damaged files make decoders raise all kinds.
            raise ValueError(f"cannot read {path}: {error}") from error


def read_picture(path: Path, grid: tuple[int, int] = (1, 1)) -> Picture:
    """The picture as a viewer shows it, turned as its EXIF data says. Its size is checked before it is decoded."""
    with _opened(path) as image:
        return _decode(image, path, grid)


def read_eyes(path: Path) -> tuple[Picture, Picture]:
    """The two views in a multi-picture JPEG, left first."""
    with _opened(path) as image:
        entries, form, eyes = getattr(image, "mpinfo", {}).get(MP_ENTRIES, ()), (image.size, image.mode), []
        for frame, entry in enumerate(entries):
            image.seek(frame)
            # Phones store previews, depth maps and gain maps in the same way.
            if (image.size, image.mode) == form and "Thumbnail" not in entry["Attribute"]["MPType"]:
                eyes.append(_decode(image, path, (1, 1)))
            if len(eyes) == 2:
                return eyes[0], eyes[1]
    extra = "; its other pictures are previews or maps" if entries else ""
    raise ValueError(f"{path} holds one view{extra}. Give the right view too, or a layout if it shows both")


def _decode(image: Image.Image, path: Path, grid: tuple[int, int]) -> Picture:
    # Reading a PNG's EXIF data may decode it, and TIFF gives its size already turned.
    check_size(min(image.size), max(image.size), grid)
    profile = image.info.get("icc_profile") or None
    if image.format == "PPM" and image.mode == "RGB" and _bits(image) > 8:
        raise ValueError("a 16-bit PPM would lose half its bits; save it as a PNG or TIFF")
    picture = Picture(_deep_levels(image, path), profile) if _is_deep(image) else _from_pillow(image, profile)
    # Asked after decoding, in which Pillow turns a TIFF itself. `exif_transpose` would fail on any mistyped tag.
    first, reversed_axes = _turn(image)
    levels = np.flip(picture.levels.swapaxes(0, first), reversed_axes)
    check_size(levels.shape[1], levels.shape[0], grid)
    return picture.with_levels(np.ascontiguousarray(levels))


def _turn(image: Image.Image) -> tuple[int, tuple[int, ...]]:
    return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), (0, ()))


def read_size(path: Path) -> tuple[int, int]:
    """(height, width) as a viewer shows it, from the header alone."""
    with _opened(path) as image:
        return image.size if "exif" in image.info and _turn(image)[0] else image.size[::-1]


def _bits(image: Image.Image) -> int:
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    arguments = cast(Any, image).tile[0].args
    if image.format == "PPM":
        return arguments[-1].bit_length() if isinstance(arguments[-1], int) else 8
    return 16 if ";16" in str(arguments) else 8


def _is_deep(image: Image.Image) -> bool:
    """Whether it is 16-bit colour, of which Pillow would keep only the upper 8 bits."""
    return image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF") and _bits(image) > 8


def _deep_levels(image: Image.Image, path: Path) -> np.ndarray:
    import imagecodecs

    levels = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(path.read_bytes())
    planar = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2
    return np.moveaxis(levels, 0, 2) if planar else levels


def _from_pillow(image: Image.Image, profile: bytes | None) -> Picture:
    if image.mode in ("I", "F"):
        raise ValueError("its values are integers or floats of unknown range; save it as an 8- or 16-bit PNG")
    if image.mode.startswith("I;16"):
        planes = [np.asarray(image).astype(np.uint16)]
        if "transparency" in image.info:
            planes.append((planes[0] != image.info["transparency"]) * np.uint16(65535))
        return Picture(np.stack(planes, 2), profile)
    if image.mode in ("CMYK", "LAB"):
        if profile and image.mode == "CMYK":
            srgb = ImageCms.createProfile("sRGB")
            with contextlib.suppress(ImageCms.PyCMSError):  # Some programs leave an RGB profile on a CMYK picture.
                image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        profile = None
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return Picture(np.atleast_3d(np.asarray(image.convert(mode))), profile)
