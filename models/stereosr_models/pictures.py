"""Picture files to tensors and back."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stereosr_models.files import atomic_write


@dataclass(frozen=True)
class Picture:
    """`rgb` is 3 x H x W and `alpha` 1 x H x W, in [0, 1]. The other fields keep a file's form for writing."""

    rgb: Tensor
    alpha: Tensor | None = None
    grey: bool = False
    sixteen_bit: bool = False
    icc_profile: bytes | None = None


def read_picture(path: Path) -> Picture:
    """The picture as a viewer shows it, turned as its EXIF data says."""
    with path.open("rb") as file:
        try:
            with Image.open(file) as image:
                deep_file = any(f";16{order}" in str(tile.args) for tile in image.tile for order in "BLN")
                picture = _decode(ImageOps.exif_transpose(image))
        except Image.UnidentifiedImageError as error:
            raise ValueError(f"{path} is not a picture in a known format") from error
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
    if deep_file and not picture.sixteen_bit:
        warnings.warn(f"{path} has 16 bits a channel; only the upper 8 are used", stacklevel=2)
    return picture


def _decode(image: Image.Image) -> Picture:
    # A profile of another colour space would misdescribe the RGB result.
    profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise ValueError("its values are integers or floats of unknown range; save it as an 8- or 16-bit PNG")
    if image.mode.startswith("I;16"):
        levels = torch.from_numpy(np.asarray(image, dtype=np.float32))[None]
        alpha = (levels != image.info["transparency"]).float() if "transparency" in image.info else None
        return Picture((levels / 65535).expand(3, -1, -1), alpha, grey=True, sixteen_bit=True, icc_profile=profile)
    transparent = image.has_transparency_data
    channels = torch.from_numpy(np.array(image.convert("RGBA" if transparent else "RGB"))).permute(2, 0, 1) / 255
    grey = image.mode in ("1", "L", "LA")
    return Picture(channels[:3], channels[3:] if transparent else None, grey, icc_profile=profile)


def to_image(picture: Picture) -> Image.Image:
    """The picture clamped and rounded to whole levels. Refuses values that are not finite."""
    channels = picture.rgb.mean(0, keepdim=True) if picture.grey else picture.rgb
    if picture.alpha is not None:
        channels = torch.cat([channels, picture.alpha])
    if not channels.isfinite().all():
        raise ValueError("the result holds values that are not finite, so it was not saved")
    # Pillow has no mode for 16-bit grey with alpha.
    dtype = np.uint16 if picture.sixteen_bit and picture.alpha is None else np.uint8
    levels = channels.clamp(0, 1).mul_(np.iinfo(dtype).max).round_()
    image = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy().astype(dtype))
    image.info["icc_profile"] = picture.icc_profile
    return image


def write_png(image: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        # On photos, higher levels take several times as long for a slightly smaller file.
        image.save(file, "PNG", compress_level=1)
