"""A checkout works without being installed, and without the packages that GPU images tend to lack."""

import os
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stereosr_kernels import __version__
from stereosr_models.media.encoding import encode_png
from stereosr_models.media.pictures import Picture
from tests.support.scenes import pixels, save, stereo_texture

ROOT = Path(__file__).parents[1]
ABSENT = ("imagecodecs", "lion_pytorch", "av", "spandrel", "openvino", "stereosr")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Gives a function that runs Python on a folder of links to all other packages, in place of its own."""
    links = tmp_path_factory.mktemp("packages")
    entries = {entry.name: entry for folder in site.getsitepackages() for entry in Path(folder).glob("*")}
    for name, entry in entries.items():
        if name.partition("-")[0] not in ABSENT:
            (links / name).symlink_to(entry)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "models", links]))}

    def run(folder, *arguments):
        command = [sys.executable, "-S", *arguments]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result

    return run


COMMANDS = f"""
import importlib.util
from stereosr_models.cli import main
assert not any(map(importlib.util.find_spec, {ABSENT}))
for command, status in [
    ("info", 0),
    ("train set --model cvhssr-t --out run --scale 2 --width 8 --depth 1 --patch 6x15 --batch 2 --steps 2", 0),
    ("eval set --weights run/model.safetensors", 0),
    ("upscale set -o large --weights run/model.safetensors", 0),
    ("upscale deep -o refused --weights run/model.safetensors", 1),
    ("train deep --model cvhssr-t --out refused --patch 4x4 --cache 0", 1),
]:
    assert main([*command.split(), *["--device=cpu"] * (command != "info")]) == status, command
"""


def test_the_commands_run_and_only_sixteen_bit_colour_is_refused(bare_python, tmp_path):
    (tmp_path / "deep").mkdir()
    for eye, view in zip("LR", stereo_texture(24, 80), strict=True):
        save(view, tmp_path / f"set/a_{eye}.png")
        (tmp_path / f"deep/a_{eye}.png").write_bytes(encode_png(Picture(view * np.uint16(257)), ""))
    result = bare_python(tmp_path, "-c", COMMANDS)
    assert result.stdout.startswith(f"stereosr {__version__}, torch")
    assert pixels(tmp_path / "large/a_R.png").shape == (48, 160, 3)
    assert result.stderr.count("a_L.png: 16-bit colour needs the imagecodecs package") == 2
    assert not (tmp_path / "refused").exists()


def test_the_gpu_tests_are_collected(bare_python):
    listing = bare_python(ROOT, "-m", "pytest", "-m", "cuda", "-q", "--collect-only", "-p", "no:cacheprovider").stdout
    assert all(f"{name}.py::" in listing for name in ("test_gpu_path", "test_trainer", "test_upscaler", "test_fuse"))
