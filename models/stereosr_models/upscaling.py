"""Runs a network on picture files."""

import dataclasses
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_models.networks import StereoNetwork
from stereosr_models.pictures import Picture, read_picture


def read_pair(left: Path, right: Path) -> tuple[Picture, Picture]:
    pair = read_picture(left), read_picture(right)
    left_size, right_size = (f"{picture.rgb.shape[2]}x{picture.rgb.shape[1]}" for picture in pair)
    if left_size != right_size:
        raise ValueError(f"the views differ in size: {left} is {left_size}, {right} is {right_size}")
    return pair


def output_paths(left: Path, right: Path, folder: Path) -> tuple[Path, Path]:
    """`folder/<stem>.png` for each view, with _L and _R added to equal stems. Never an input's own file."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    # Some file systems ignore case.
    left_mark, right_mark = ("_L", "_R") if left.stem.casefold() == right.stem.casefold() else ("", "")
    paths = folder / f"{left.stem}{left_mark}.png", folder / f"{right.stem}{right_mark}.png"
    for path in paths:
        # Resolved first: `new/../picture.png` names an input even while `new` does not exist.
        target = path.resolve()
        if target.exists() and (target.samefile(left) or target.samefile(right)):
            raise ValueError(f"{path} is an input and would be overwritten; choose another output folder")
    return paths


@torch.inference_mode()
def upscale_pair(model: StereoNetwork, left: Picture, right: Picture) -> tuple[Picture, Picture]:
    weight = next(model.parameters())
    left_rgb, right_rgb = model(left.rgb[None].to(weight), right.rgb[None].to(weight))
    return _with_colours(left, left_rgb[0]), _with_colours(right, right_rgb[0])


def _with_colours(picture: Picture, rgb: Tensor) -> Picture:
    alpha = None if picture.alpha is None else F.interpolate(picture.alpha[None], rgb.shape[1:], mode="bicubic")[0]
    return dataclasses.replace(picture, rgb=rgb.float().cpu(), alpha=alpha)
