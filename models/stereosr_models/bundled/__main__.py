"""Makes the bundled weights again: `python -m stereosr_models.bundled SCALE FOLDER`. It resumes like any run."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from stereosr_models.bundled.scenes import Painter
from stereosr_models.progress import progress_bar
from stereosr_models.training import train

SCENES = 600
NETWORK = {"width": 32, "depth": 6}
RECIPE = {"loss": "mse", "optimiser": "adam", "betas": (0.9, 0.99), "batch": 4, "patch": (20, 48)}


class Stage(NamedTuple):
    scale: int
    busy: bool
    steps: int
    rate: float


FIRST = Stage(4, busy=False, steps=9000, rate=3e-3)
LAST = {4: Stage(4, busy=True, steps=7000, rate=3e-3), 2: Stage(2, busy=True, steps=2500, rate=3e-3)}
"""Both scales go on from the first stage's weights."""


def write_scenes(folder: Path, stage: Stage) -> None:
    painter, names = Painter(seed=int(stage.busy), busy=stage.busy), (f"LR_x{stage.scale}", "HR")
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in progress_bar(range(SCENES), unit="scene"):
        for name, views in zip(names, painter.pair(stage.scale), strict=True):
            for eye, view in zip("LR", views, strict=True):
                Image.fromarray(view).save(folder / name / f"{index:04}_{eye}.bmp")


def run_stage(root: Path, stage: Stage, start: Path | None = None) -> Path:
    folder = root / f"x{stage.scale}{'-busy' * stage.busy}"
    if not (folder / "run").exists():
        write_scenes(folder / "scenes", stage)
    settings: dict[str, Any] = {**NETWORK, **RECIPE, "scale": stage.scale, "steps": stage.steps, "rate": stage.rate}
    return train(folder / "scenes", "cvhssr-t", out=folder / "run", start=start, device="cpu", **settings)


def main() -> None:
    parser = argparse.ArgumentParser("python -m stereosr_models.bundled", description=__doc__)
    parser.add_argument("scale", type=int, choices=list(LAST))
    parser.add_argument("folder", type=Path, help="for the scenes and the runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(run_stage(arguments.folder, LAST[arguments.scale], start=run_stage(arguments.folder, FIRST)))


if __name__ == "__main__":
    main()
