"""Tells a dataset's low-resolution pictures from its ground truth by their names."""

import re
from typing import NamedTuple

_WORD = re.compile(
    r"(?:^|[_. -])(?:(?P<low>lr|lq|low[_-]?res(?:olution)?)|hr|hq|gt|high[_-]?res(?:olution)?|ground[_-]?truth)"
    r"(?:[_-]?(?:bic|bicubic|bilinear|unknown|mod\d+))?(?:[_-]?x?(?P<scale>[2-8])x?)?(?:[_-]bicubic)?(?=$|[_. -])",
    re.IGNORECASE,
)
_SCALE_FOLDER = re.compile(r"(?:bicubic[_-]?)?(?:x([2-8])|([2-8])x)|bicubic", re.IGNORECASE)
_PATCHES = re.compile(r"patches_x(\d+)", re.IGNORECASE)
SCALE_ENDING = re.compile(r"[_. -]?(?<![a-z])x([2-8])$", re.IGNORECASE)


class Marks(NamedTuple):
    scene: tuple[str, ...]
    """What is left of the names, which is the same at every resolution."""
    low: bool | None
    """None if the names do not say."""
    scales: set[int]


def read_marks(parts: tuple[str, ...], stem: str = "") -> Marks:
    """From the parts of a scene's name, and the stem of one of its files. The innermost word decides."""
    scene, scales, shrunk = [], set(), False
    low = False if stem.lower() in ("hr0", "hr1") else None
    for part in parts:
        if word := _WORD.search(part):
            low, part = bool(word["low"]), _WORD.sub("", part).strip("_. -")
            # The truth serves every scale, and the 2 of `HR_2` may be anything.
            scales.add(word["scale"] if low or "x" in word[0].lower() else None)
        elif folder := _SCALE_FOLDER.fullmatch(part):
            shrunk, part = True, ""
            scales.add(folder[1] or folder[2])
        elif patches := _PATCHES.fullmatch(part):
            scales.add(patches[1])
        scene.append(part)
    # Before the eye, as in `4x4_L`, such an ending is a scale only among low-resolution pictures.
    if scene and (ending := SCALE_ENDING.search(scene[-1])) and (stem[-2:].lower() == f"x{ending[1]}" or low):
        shrunk, scene[-1] = True, scene[-1][: ending.start()]
        scales.add(ending[1])
    if stem.lower() in ("lr0", "lr1") or (shrunk and low is None):
        low = True
    return Marks(tuple(filter(None, scene)), low, {int(scale) for scale in scales if scale})
