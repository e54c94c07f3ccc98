"""Small stereo scenes, and a network whose result is known."""

import numpy as np
import torch
from PIL import Image, ImageDraw

import stereosr_models as sm
from stereosr_models.media.tensors import views_to_unit
from tests.support.shared import shared_file


def texture(height, width, seed=0):
    """Smooth random colour, H x W x 3 uint8."""
    coarse = np.random.default_rng(seed).integers(20, 236, (height // 3 + 2, width // 3 + 2, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def stereo_texture(height, width, seed=0, rows=0):
    """Two views of one texture, 4 pixels apart, with the scene `rows` lower in the right one."""
    scene = texture(height + 40, width + 4, seed)
    return scene[20:-20, :-4], scene[20 - rows : height + 20 - rows, 4:]


def bilinear_network(scale=2):
    """A network whose result is the bilinear enlargement."""
    model = sm.build("nafssr-t", scale, width=4, depth=1).eval()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def save(levels, path, *args, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(levels).save(path, *args, **options)
    return path


def as_tensor(views):
    return views_to_unit(views)


def page_of_text():
    page = Image.new("RGB", (128, 48), "white")
    for top in range(0, 48, 11):
        ImageDraw.Draw(page).text((2, top), "The quick brown fox 123 jumps", fill="black")
    return np.array(page)


# What makes the published weights diverge.
HARD = {
    "caption": lambda: np.stack([pixels(shared_file(f"cases/caption_{eye}.png"))[..., :3] for eye in "LR"]),
    "stripes": lambda: np.broadcast_to(np.uint8(np.arange(64) % 2 * 255)[:, None], (2, 40, 64, 3)),
    "noise": lambda: np.random.default_rng(0).integers(0, 2, (2, 40, 64, 3), dtype=np.uint8) * 255,
    "text": lambda: np.stack([page_of_text(), np.roll(page_of_text(), 2, 1)]),
}
