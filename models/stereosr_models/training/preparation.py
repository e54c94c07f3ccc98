"""Turns a request into a network, a recipe and two sets of scenes."""

import dataclasses
import hashlib
import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stereosr_models.checkpoints import load
from stereosr_models.data.resolutions import read_marks
from stereosr_models.data.scenes import Scene, find_scenes
from stereosr_models.files import PathLike
from stereosr_models.media.pictures import read_size
from stereosr_models.networks import StereoNetwork, build, from_architecture
from stereosr_models.training.settings import RECIPES, Recipe, recipe_for

_VALIDATION, _TEST = re.compile(r"val|valid|validation", re.IGNORECASE), re.compile(r"test|testing", re.IGNORECASE)
_RECIPE_FIELDS = {field.name for field in dataclasses.fields(Recipe)}


def network_and_recipe(
    name: str | None, start: PathLike | None, settings: dict[str, Any]
) -> tuple[StereoNetwork, Recipe]:
    """`settings` are fields of the recipe and options of the network."""
    options = {key: value for key, value in settings.items() if key not in _RECIPE_FIELDS}
    changes = {key: value for key, value in settings.items() if key in _RECIPE_FIELDS}
    donor = None if start is None else load(start, None if Path(start).expanduser().is_file() else options.get("scale"))
    if donor is None and name not in RECIPES:
        raise ValueError(f"give weights to start from, or a network: one of {', '.join(RECIPES)}")
    recipe = RECIPES[name] if name in RECIPES else recipe_for(donor.architecture if donor else {})
    if "rate" in changes:
        changes.setdefault("final_rate", recipe.final_rate * changes["rate"] / recipe.rate)
    recipe = dataclasses.replace(recipe, **changes)
    if donor is not None:
        options = {"scale": donor.scale} | options

    torch.default_generator.manual_seed(recipe.seed)
    model = from_architecture(donor.architecture | options) if donor and not name else build(name or "", **options)
    if "pool_box" in model.architecture and "pool_box" not in options:
        # Local pooling should cover one and a half training patches.
        setattr(model, "pool_box", tuple(side * 3 // 2 for side in recipe.patch))  # noqa: B010
    if donor is not None:
        _take_weights(model, donor)
    return model, recipe


def _take_weights(model: StereoNetwork, donor: StereoNetwork) -> None:
    """All of them, but for a change of scale, which leaves the enlarging layers fresh."""
    ours, theirs = (m.without_derived(m.state_dict()) for m in (model, donor))
    misfits = sorted(
        key for key in ours | theirs if key not in ours or key not in theirs or ours[key].shape != theirs[key].shape
    )
    if wrong := [key for key in misfits if model.scale == donor.scale or not key.startswith(("up.", "upsample."))]:
        raise ValueError(f"the weights to start from do not fit this network: {wrong[0]} differs")
    if misfits:
        warnings.warn(
            f"the weights are for x{donor.scale}, so the enlarging layers that differ start afresh", stacklevel=2
        )
    model.load_state_dict({key: value for key, value in theirs.items() if key not in misfits}, strict=False)


def _words(folder: str) -> list[str]:
    """Those of a name such as `DIV2K_valid_HR`. Any other name counts whole, since `test_track` may be a scene."""
    marks = read_marks((folder,))
    return [folder] if marks.low is None else re.split(r"[_. -]", "".join(marks.scene))


def split_scenes(dataset: Path, validation: Path | None, scale: int) -> tuple[list[Scene], list[Scene]]:
    """Training and validation scenes. Nothing is trained on that lies in a folder named for validation or testing."""

    def lies_in(path: Path, folder: re.Pattern[str]) -> bool:
        return any(folder.fullmatch(word) for part in path.relative_to(dataset).parent.parts for word in _words(part))

    # A challenge's test scenes come without their truth.
    scenes = find_scenes(dataset, scale, lambda path: not lies_in(path, _TEST))
    held_out = find_scenes(validation, scale) if validation else [s for s in scenes if lies_in(s.high[0], _VALIDATION)]
    same = validation is not None and validation.samefile(dataset)
    taken = set() if same else {scene.high[0].resolve() for scene in held_out}
    training = [s for s in scenes if not (lies_in(s.high[0], _VALIDATION) or s.high[0].resolve() in taken)]
    if not training:
        raise ValueError(f"{dataset} holds validation and test scenes only")
    return training, held_out


def large_enough(scenes: Sequence[Scene], scale: int, patch: tuple[int, int]) -> list[Scene]:
    """The scenes that hold a patch. It warns of the others."""
    fits = [all(side // scale >= n for side, n in zip(read_size(s.high[0]), patch, strict=True)) for s in scenes]
    if not all(fits):
        first, others = scenes[fits.index(False)].high[0], fits.count(False) - 1
        fault = f"{first}{f' and {others} more scenes' * bool(others)}: less than a patch of {patch[0]}x{patch[1]}"
        if not any(fits):
            raise ValueError(f"{fault} at x{scale}")
        warnings.warn(f"leaving out {fault} at x{scale}", stacklevel=2)
    return list(itertools.compress(scenes, fits))


def fingerprint(scenes: Sequence[Scene]) -> str:
    """By names and file sizes, so that a dataset may move."""
    listing = [(scene.name, [path.stat().st_size for path in scene.files()]) for scene in scenes]
    return f"{len(scenes)} scenes, {hashlib.sha256(repr(listing).encode()).hexdigest()[:12]}"
