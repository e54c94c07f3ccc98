"""The ways that two views are packed into files."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F

from stereosr_models.media.pictures import Picture
from stereosr_models.media.tensors import store_levels, to_unit

Pair = tuple[Picture, Picture]


def _alike(pair: Pair) -> Pair:
    """Both views with the channels and depth that hold either."""
    grey, alpha = all(p.is_grey for p in pair), any(p.has_alpha for p in pair)
    left, right = (p.converted(grey, alpha, np.result_type(*(p.levels.dtype for p in pair))) for p in pair)
    return left, right


def _joined(axis: int, right_first: bool = False) -> Callable[[Pair], list[Picture]]:
    def join(pair: Pair) -> list[Picture]:
        left, right = _alike(pair)
        levels = [left.levels, right.levels]
        return [left.with_levels(np.concatenate(levels[::-1] if right_first else levels, axis))]

    return join


def _anaglyph(pair: Pair) -> list[Picture]:
    """For red and cyan glasses, red on the left eye."""
    left, right = (p.converted(False, False, p.levels.dtype) for p in _alike(pair))
    return [left.with_levels(np.concatenate([left.levels[..., :1], right.levels[..., 1:]], 2))]


class Form(NamedTuple):
    pack: Callable[[Pair], list[Picture]]
    suffix: str = ".png"
    axis: int | None = None
    """The axis along which one picture holds both views, if it does."""
    right_first: bool = False
    squeezed: bool = False
    """Whether each view has half its size along that axis."""

    @property
    def grid(self) -> tuple[int, int]:
        return 1 + (self.axis == 1), 1 + (self.axis == 0)

    def unpack(self, picture: Picture) -> Pair:
        assert self.axis is not None
        side = picture.levels.shape[self.axis]
        if side < 2:
            raise ValueError(f"a picture of {picture.size} does not split into two views")
        # An odd picture loses its middle line.
        first, _, second = map(picture.with_levels, np.split(picture.levels, [side // 2, side - side // 2], self.axis))
        return (second, first) if self.right_first else (first, second)


def _packed(suffix: str, axis: int, right_first: bool = False, squeezed: bool = False) -> Form:
    return Form(_joined(axis, right_first), suffix, axis, right_first, squeezed)


FORMS = {
    "files": Form(list),
    "side-by-side": _packed(".png", 1),
    "over-under": _packed(".png", 0),
    "half-side-by-side": _packed(".png", 1, squeezed=True),
    "half-over-under": _packed(".png", 0, squeezed=True),
    "anaglyph": Form(_anaglyph),
    "mpo": Form(lambda pair: list(_alike(pair)), ".mpo"),
    # These two are made for crossed eyes.
    "jps": _packed(".jps", 1, right_first=True),
    "pns": _packed(".pns", 1, right_first=True),
}
LAYOUTS = ("side-by-side", "over-under", "half-side-by-side", "half-over-under")
"""The forms that a file's name and content do not reveal."""


def view_stretch(source_form: str, target_form: str) -> tuple[float, float]:
    """By how much a view's height and width change between two forms, of which either may squeeze it."""

    def shares(name: str) -> list[float]:
        form = FORMS.get(name)
        return [0.5 if form and form.squeezed and form.axis == axis else 1 for axis in (0, 1)]

    (source_height, source_width), (target_height, target_width) = shares(source_form), shares(target_form)
    return target_height / source_height, target_width / source_width


def refitted(view: Picture, source_form: str, target_form: str) -> Picture:
    if (stretch := view_stretch(source_form, target_form)) == (1, 1):
        return view
    resized = F.interpolate(to_unit(view.levels)[None], scale_factor=stretch, mode="bicubic", antialias=True)[0]
    levels = np.empty((*resized.shape[1:], len(resized)), view.levels.dtype)
    store_levels(levels, resized)
    return view.with_levels(levels)
