"""Finds the scenes of a dataset in any of the usual layouts, and reads them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stereosr_models.data.downscaling import crop_to_multiple, downscale
from stereosr_models.media import naming, pictures

_HIGH = re.compile(r"hr|gt", re.IGNORECASE)
_LOW = re.compile(r"lr(?:[_-]?x?(\d+))?", re.IGNORECASE)
_PATCHES = re.compile(r"patches_x(\d+)", re.IGNORECASE)


class Scene(NamedTuple):
    """The (left, right) files of one scene. With no low-resolution ones, they are made by the official recipe."""

    name: str
    high: tuple[Path, Path]
    low: tuple[Path, Path] | None

    def read(self, scale: int) -> tuple[np.ndarray, np.ndarray]:
        """The low- and the high-resolution pair, each 2 x H x W x 3 uint8, exactly `scale` apart in size."""
        high = _read_pair(self.high)
        if min(high.shape[1:3]) < scale:
            raise ValueError(f"{self.high[0]} is smaller than {scale}x{scale} pixels")
        high = np.stack([crop_to_multiple(view, scale) for view in high])
        if self.low is None:
            return np.stack([downscale(view, scale) for view in high]), high
        low = _read_pair(self.low)
        if (low.shape[1] * scale, low.shape[2] * scale) != high.shape[1:3]:
            expected = f"{high.shape[2] // scale}x{high.shape[1] // scale}"
            raise ValueError(
                f"{self.low[0]} is {low.shape[2]}x{low.shape[1]}; {self.high[0]} at x{scale} needs {expected}"
            )
        return low, high

    def files(self) -> tuple[Path, ...]:
        return (*self.high, *(self.low or ()))


def _read_pair(paths: tuple[Path, Path]) -> np.ndarray:
    # A scene's truth may be as large as an enlarged view of the usual size.
    left, right = (pictures.read_picture(path, (2, 2)) for path in paths)
    if left.size != right.size:
        raise ValueError(f"the views differ in size: {paths[0]} is {left.size}, {paths[1]} is {right.size}")
    return np.stack([left.rgb8(), right.rgb8()])


def _views(root: Path, scale: int) -> Iterator[tuple[tuple[naming.Scene, bool], int, Path]]:
    """((scene, is low resolution), eye, file) for each picture that belongs to this scale."""
    for path in naming.list_files(root, pictures.SUFFIXES):
        if named := naming.identify(path.relative_to(root)):
            parts, eye = named
            marks = [match for part in parts if (match := _LOW.fullmatch(part) or _PATCHES.fullmatch(part))]
            if all(int(mark[1] or scale) == scale for mark in marks):
                low = path.stem.lower() in ("lr0", "lr1") or any(mark.re is _LOW for mark in marks)
                yield (
                    (tuple(part for part in parts if not (_HIGH.fullmatch(part) or _LOW.fullmatch(part))), low),
                    eye,
                    path,
                )


def find_scenes(root: Path, scale: int, wanted: Callable[[Path], bool] = lambda path: True) -> list[Scene]:
    """Every scene under a folder, by name. Half a scene is an error: a score over fewer scenes would mislead."""
    if _LOW.fullmatch(root.resolve().name):
        raise ValueError(f"{root} holds low-resolution pictures only; give the folder above it")
    pairs, complaints = naming.pair_up(view for view in _views(root, scale) if wanted(view[2]))
    complaints += [
        f"{pair[0]} has no high-resolution picture" for (s, low), pair in pairs.items() if (s, False) not in pairs
    ]
    if complaints:
        raise ValueError(complaints[0] + (f" (and {len(complaints) - 1} more faults)" if len(complaints) > 1 else ""))
    scenes = [
        Scene("/".join(parts) or root.resolve().name, pair, pairs.get((parts, True)))
        for (parts, low), pair in sorted(pairs.items())
        if not low
    ]
    if not scenes:
        raise ValueError(f"{root} holds no stereo pairs for x{scale}, such as HR/0001_L.png and HR/0001_R.png")
    return scenes
