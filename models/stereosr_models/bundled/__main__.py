"""Makes the bundled weights again: `python -m stereosr_models.bundled SCALE FOLDER`. It resumes like any run."""

import argparse
from pathlib import Path

import torch
from PIL import Image

from stereosr_models import load
from stereosr_models.bundled import weights_file
from stereosr_models.bundled.scenes import Painter
from stereosr_models.checkpoints.writing import save
from stereosr_models.progress import progress_bar
from stereosr_models.training import train

SCENES = 600
NETWORK = {"width": 32, "depth": 6}
RECIPE = {"loss": "mse", "optimiser": "adam", "rate": 3e-3, "betas": (0.9, 0.99), "batch": 4, "patch": (20, 48)}
STEPS = {4: 9000, 2: 6000}


def write_scenes(folder: Path, scale: int) -> None:
    painter = Painter(seed=0)
    for name in ("HR", f"LR_x{scale}"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in progress_bar(range(SCENES), unit="scene"):
        for name, views in zip((f"LR_x{scale}", "HR"), painter.pair(scale), strict=True):
            for eye, view in zip("LR", views, strict=True):
                Image.fromarray(view).save(folder / name / f"{index:04}_{eye}.bmp")


def main() -> None:
    parser = argparse.ArgumentParser("python -m stereosr_models.bundled", description=__doc__)
    parser.add_argument("scale", type=int, choices=list(STEPS))
    parser.add_argument("folder", type=Path, help="for the scenes and the run")
    arguments = parser.parse_args()
    scale, folder = arguments.scale, arguments.folder / f"x{arguments.scale}"
    torch.set_num_threads(1)
    if not (folder / "run").exists():
        write_scenes(folder / "scenes", scale)
    settings = {**NETWORK, **RECIPE, "scale": scale, "steps": STEPS[scale]}
    weights = train(folder / "scenes", "cvhssr-t", out=folder / "run", device="cpu", **settings)
    save(load(weights), folder / weights_file(scale).name)
    print(folder / weights_file(scale).name)


if __name__ == "__main__":
    main()
