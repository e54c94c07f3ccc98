"""Small CVHSSR weights that ship with the package, and the recipe that made them."""

from pathlib import Path

NAME = "bundled"


def weights_file(scale: int) -> Path:
    return Path(__file__).with_name(f"x{scale}.safetensors")
