"""Makes the bundled weights again: `python -m stereosr_models.bundled SCALE FOLDER`. It resumes like any run."""

import argparse
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from stereosr_models.bundled.scenes import Painter
from stereosr_models.progress import progress_bar
from stereosr_models.training import train

SCENES = 900
NETWORK = {"width": 32, "depth": 6}
RECIPE: dict[str, Any] = {"loss": "mse", "optimiser": "adam", "betas": (0.9, 0.99), "rate": 3e-3}
BATCHES: dict[str, Any] = {"batch": 4, "patch": (20, 48)}
STEPS = {4: 18000, 2: 2500}


def write_scenes(folder: Path, scale: int) -> None:
    calm, busy, names = Painter(seed=0, busy=False), Painter(seed=1, busy=True), (f"LR_x{scale}", "HR")
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in progress_bar(range(SCENES), unit="scene"):
        for name, views in zip(names, (busy if index % 3 else calm).pair(scale), strict=True):
            for eye, view in zip("LR", views, strict=True):
                Image.fromarray(view).save(folder / name / f"{index:04}_{eye}.bmp")


def make_weights(root: Path, scale: int) -> Path:
    """Those for x2 go on from those for x4."""
    start = make_weights(root, 4) if scale == 2 else None
    scenes, run = (root / f"x{scale}" / name for name in ("scenes", "run"))
    if not run.exists():
        write_scenes(scenes, scale)
    settings = {**NETWORK, **RECIPE, **BATCHES, "scale": scale, "steps": STEPS[scale]}
    return train(scenes, "cvhssr-t", out=run, start=start, device="cpu", **settings)


def main() -> None:
    parser = argparse.ArgumentParser("python -m stereosr_models.bundled", description=__doc__)
    parser.add_argument("scale", type=int, choices=list(STEPS))
    parser.add_argument("folder", type=Path, help="for the scenes and the runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(make_weights(arguments.folder, arguments.scale))


if __name__ == "__main__":
    main()
