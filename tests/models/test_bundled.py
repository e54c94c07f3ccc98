import re

import numpy as np
import pytest

import stereosr_models as sm
from stereosr_models import bundled
from stereosr_models.bundled import __main__ as recipe
from stereosr_models.cli import main
from stereosr_models.ensemble import Ensemble
from stereosr_models.upscaling.repair import Guard, is_sound
from tests.support.scenes import HARD, as_tensor, pixels, save, stereo_texture
from tests.support.shared import shared_file


@pytest.mark.parametrize("scale", [2, 4])
def test_the_files_are_small_and_of_the_recipes_network(scale):
    architecture = sm.load("bundled", scale).architecture
    assert bundled.weights_file(scale).stat().st_size < 1_000_000
    assert architecture.items() >= (recipe.NETWORK | {"scale": scale}).items()


def test_beats_bicubic_by_a_decibel():
    scores = sm.evaluate(shared_file("data/flickr1024/Validation"), "bundled").as_json()
    assert scores["psnr"] >= scores["bicubic"]["psnr"] + 1.0


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("name", ["caption", "stripes", "text", "uniform noise"])
def test_needs_no_repair(name, scale):
    uniform = np.random.default_rng(0).integers(0, 256, (2, 40, 64, 3), dtype=np.uint8)
    pair = as_tensor(uniform if name == "uniform noise" else HARD[name]())
    assert is_sound(Ensemble("bundled", scale)(pair), pair)


@pytest.mark.parametrize("scale", [2, 4])
def test_binary_noise_overshoots_and_is_repaired(scale):
    pair, guard = as_tensor(HARD["noise"]()), Guard(scale)
    assert is_sound(Ensemble("bundled", scale)(pair, guard), pair)
    assert guard.remark().startswith("repaired")


def test_upscale_falls_back_and_says_so_but_eval_does_not(tmp_path, capsys):
    files = [
        str(save(view, tmp_path / f"in/a_{eye}.png")) for eye, view in zip("LR", stereo_texture(20, 30), strict=True)
    ]
    assert main(["upscale", *files, "-o", str(tmp_path / "out"), "--scale", "2"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "using the small bundled weights" in line
    assert pixels(tmp_path / "out/a_L.png").shape == (40, 60, 3)
    assert main(["eval", str(tmp_path / "in")]) == 1


def test_demo(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    ours, bicubic = map(float, re.findall(r"([\d.]+) dB", printed))
    assert ours > bicubic + 1
    assert "speed-up" in printed
    assert pixels(tmp_path / "comparison.png").shape == (616, 872, 3)


@pytest.mark.filterwarnings("ignore:the weights are for x4")
def test_the_recipe_runs_and_repeats_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "SCENES", 6)
    monkeypatch.setattr(recipe, "STEPS", {4: 1, 2: 1})
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    for folder in "ab":
        monkeypatch.setattr("sys.argv", ["recipe", "2", str(tmp_path / folder)])
        recipe.main()
    first, second = (tmp_path / folder / "x2/run/model.safetensors" for folder in "ab")
    assert first.read_bytes() == second.read_bytes()
    left, right = (pixels(tmp_path / f"a/x4/scenes/HR/0000_{eye}.bmp") for eye in "LR")
    assert not np.array_equal(left, right)
