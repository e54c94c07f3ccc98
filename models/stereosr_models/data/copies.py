"""Refuses ground truth that is a shrunk copy of other ground truth, as in a layout whose names are unknown."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from stereosr_models.data.resolutions import SCALE_ENDING
from stereosr_models.media import pictures

# A layout's fault repeats in every scene, so a sample shows it.
_SAMPLE = 16
_LEAST_CORRELATION = 0.98


def refuse_shrunk_copies(truths: Iterable[tuple[str, Path]]) -> None:
    """From each scene's name and left view."""
    namesakes = defaultdict(list)
    for name, path in truths:
        namesakes[SCALE_ENDING.sub("", name.rpartition("/")[2])].append(path)
    groups = [paths for paths in namesakes.values() if len(paths) > 1]
    thumbnail = functools.cache(_thumbnail)
    for paths in groups[:: len(groups) // _SAMPLE + 1]:
        by_size = defaultdict(list)
        for path in paths:
            by_size[pictures.read_size(path)].append(path)
        for (rows, columns), factor in itertools.product(by_size, range(2, 9)):
            smaller = by_size.get((rows // factor, columns // factor), [])
            for large, small in itertools.product(by_size[rows, columns][:_SAMPLE], smaller[:_SAMPLE]):
                if thumbnail(large) @ thumbnail(small) > _LEAST_CORRELATION:
                    raise ValueError(
                        f"the set is ambiguous: {small} is {large} at 1/{factor} of its size, but no name says so; "
                        f"name the folders HR and LR_x{factor}, or give only the one with the ground truth"
                    )


def _thumbnail(path: Path) -> np.ndarray:
    """Centred and of length 1, so that the product of two is their correlation."""
    picture = Image.fromarray(pictures.read_picture(path, (2, 2)).rgb8())
    values = np.asarray(picture.convert("F").resize((8, 8), Image.Resampling.BICUBIC)).ravel()
    centred: np.ndarray = values - values.mean()
    return centred / max(float(np.linalg.norm(centred)), 1.0)
