"""Finds the two views of a scene by their names, never by their order in a listing."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

LEFT, RIGHT = 0, 1
_SIDES = {"l": LEFT, "left": LEFT, "r": RIGHT, "right": RIGHT}
# iPASSR's and Middlebury's files, then KITTI's folders.
_STEMS = {
    "hr0": LEFT,
    "hr1": RIGHT,
    "lr0": LEFT,
    "lr1": RIGHT,
    "im0": LEFT,
    "im1": RIGHT,
    "view1": LEFT,
    "view5": RIGHT,
}
_CAMERAS = {"cam0": LEFT, "cam1": RIGHT}
_KITTI = {"colored_0": LEFT, "colored_1": RIGHT, "image_2": LEFT, "image_3": RIGHT, "image_02": LEFT, "image_03": RIGHT}
_FOLDERS = _KITTI | _CAMERAS | _SIDES
_SIDE_LAST = re.compile(r"(?:(?P<scene>.*)[_. -])?(?P<side>l|r|left|right)", re.IGNORECASE)
_SIDE_FIRST = re.compile(r"(?P<side>left|right)[_. -]?(?P<scene>\d.*)", re.IGNORECASE)
# Less certain, so a folder that names an eye overrules them. None takes a letter of a word for the eye.
_SIDE_WITHIN = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<before>.*\d|.*[_. -]|)(?P<side>l|r|left|right)(?P<after>[_. -]?x\d|[_. -](?:[hl][rq]|gt)(?:_?x\d)?)",
        r"(?P<before>.*\d)(?P<side>(?-i:L|R)|left|right)(?P<after>)",
        r"(?P<before>\d+)(?P<side>l|r)(?P<after>)",
        r"(?P<before>.*[_. -])(?P<side>left|right)(?P<after>[_. -]?\d.*)",
        r"(?P<before>.*[_. -]|)(?P<side>l|r)(?P<after>[_. -]\d+)",
        r"(?P<before>.*[_. -]|)(?P<side>cam[01])(?P<after>[_. -].*|)",
    )
]

Scene = tuple[str, ...]
"""A file's folders and stem, without what tells its eye."""
Key = TypeVar("Key", bound=Hashable)


def identify(path: PurePath) -> tuple[Scene, int] | None:
    """The scene and the eye that a relative path names, if it names any."""
    *folders, _ = path.parts
    if (eye := _STEMS.get(path.stem.lower())) is not None:
        return tuple(folders), eye
    if match := _SIDE_LAST.fullmatch(path.stem) or _SIDE_FIRST.fullmatch(path.stem):
        return (*folders, *filter(None, [match["scene"]])), _SIDES[match["side"].lower()]
    stem = path.stem
    if match := next(filter(None, (pattern.fullmatch(stem) for pattern in _SIDE_WITHIN)), None):
        stem = "_".join(filter(None, (match[name].strip("_. -") for name in ("before", "after"))))
    for index in reversed(range(len(folders))):
        if (eye := _FOLDERS.get(folders[index].lower())) is not None:
            return (*folders[:index], *folders[index + 1 :], *filter(None, [stem])), eye
    return ((*folders, *filter(None, [stem])), _FOLDERS[match["side"].lower()]) if match else None


def pair_up(views: Iterable[tuple[Key, int, Path]]) -> tuple[dict[Key, tuple[Path, Path]], list[str]]:
    """From (scene, eye, file), each scene's left and right file, and a complaint for each with no clear pair."""
    scenes: dict[Key, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for scene, eye, path in views:
        scenes[scene][eye].append(path)
    pairs, complaints = {}, []
    for scene, (lefts, rights) in scenes.items():
        if len(lefts) == len(rights) == 1:
            pairs[scene] = lefts[0], rights[0]
        elif len(lefts) > 1 or len(rights) > 1:
            complaints.append(f"{' and '.join(map(str, lefts if len(lefts) > 1 else rights))} name the same view")
        else:
            complaints.append(f"{(lefts or rights)[0]} has no {'right' if lefts else 'left'} view beside it")
    return pairs, complaints
