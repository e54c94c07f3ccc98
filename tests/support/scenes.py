"""Small stereo scenes, and a network whose result is known."""

import numpy as np
import torch
from PIL import Image

import stereosr_models as sm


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
