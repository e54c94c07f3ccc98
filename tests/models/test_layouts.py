from pathlib import Path

import pytest

from stereosr_models.data.downscaling import downscale
from stereosr_models.data.scenes import find_scenes
from stereosr_models.media.naming import LEFT, RIGHT, identify
from stereosr_models.training.preparation import split_scenes
from tests.support.scenes import save, stereo_texture


def write(pattern, shrink=1, seed=0):
    views = stereo_texture(48, 96, seed)
    paths = tuple(Path("set", pattern.format(eye) + ".png") for eye in "LR")
    for view, path in zip(views, paths, strict=True):
        save(downscale(view, shrink) if shrink > 1 else view, path)
    return paths


@pytest.mark.parametrize(
    ("left", "right", "scene"),
    [
        ("0001L", "0001R", "0001"),
        ("0001l", "0001r", "0001"),
        ("shot7left", "shot7right", "shot7"),
        ("a_left_0001", "a_right_0001", "a_0001"),
        ("a-L-0001", "a-R-0001", "a_0001"),
        ("1_Lx4", "1_Rx4", "1_x4"),
        ("drive/image_02/data/5", "drive/image_03/data/5", "drive/data/5"),
        ("cam0/data/5", "cam1/data/5", "data/5"),
        ("a/cam0", "a/cam1", "a"),
        ("cam0_5", "cam1_5", "5"),
        ("left/0001L", "right/0001R", "0001"),
        ("left/turn_right_1", "right/turn_right_1", "turn_1"),
    ],
)
def test_twins(left, right, scene):
    parts = tuple(scene.split("/"))
    assert [identify(Path(f"{name}.png")) for name in (left, right)] == [(parts, LEFT), (parts, RIGHT)]


@pytest.mark.parametrize(
    "name",
    [
        "hotel",
        "tower",
        "HOTEL",
        "hotel_1",
        "towerx4",
        "bright_01",
        "a_right_way",
        "cola_2l",
        "R0010001",
        "webcam0",
        "image_02",
    ],
)
def test_ordinary_names_have_no_eye(name):
    assert identify(Path(f"{name}.png")) is None


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("gt/1_{}", "lq/1_{}"),
        ("HR/1_{}", "LR_bicubic/X4/1_{}"),
        ("HR/1_{}", "LR_bicubic/X4/1_{}x4"),
        ("HR/1_{}", "LR/bicubic/4x/1x4_{}"),
        ("HR/1_{}", "X4/1_{}"),
        ("val_HR/1_{}", "val_LR/1_{}"),
        ("val/1_{}", "val_LR_x4/1_{}"),
        ("GTmod12/1{}", "LRbicx4/1{}"),
        ("high_res/1_{}", "low_res/1_{}"),
        ("x4/hr/1_{}", "x4/lr/1_{}"),
        ("1_{}", "1_{}x4"),
        ("1_{}_HR", "1_{}_LR"),
        ("1_gt_{}", "1_lq_{}"),
    ],
)
def test_low_resolution_is_never_taken_for_truth(high, low):
    expected = write(high), write(low, 4)
    if "4" in low:
        write(low.replace("4", "2"), 2)
    assert [(scene.high, scene.low) for scene in find_scenes(Path("set"), 4)] == [expected]


@pytest.mark.parametrize(
    ("files", "root", "cause"),
    [
        ({"HR/1_{}": 1, "LR_bicubic/1_{}": 4, "LR_unknown/1_{}": 4}, "", "LR_unknown.* name the same view"),
        ({"HR/1_{}": 1, "gt/1_{}": 1}, "", "name the same view"),
        ({"1_{}x4": 4}, "", "has no high-resolution picture"),
        ({"1_{}": 1, "{}/bmw_x5": 1}, "", "bmw_x5.png is named as a picture of another scale"),
        ({"train_HR/1_{}": 1, "val_LR/1_{}": 4}, "", "has no high-resolution picture"),
        ({"val_LR/1_{}": 4}, "val_LR", "low-resolution pictures only"),
        ({"LR_bicubic/X4/1_{}": 4}, "LR_bicubic/X4", "low-resolution pictures only"),
        ({"target/1_{}": 1, "input/1_{}": 4}, "", "ambiguous: .*input.* at 1/4 of its size"),
        ({"1_{}": 1, "1x2_{}": 2}, "", "ambiguous: .*1x2_L.* at 1/2 of its size"),
    ],
)
def test_an_ambiguous_set_is_refused(files, root, cause):
    for pattern, shrink in files.items():
        write(pattern, shrink)
    with pytest.raises(ValueError, match=cause):
        find_scenes(Path("set", root), 4)


def test_ordinary_scenes_keep_the_names_that_stored_runs_know():
    names = ["4x4", "a/1", "b/1", "box2", "chrome/length", "train_HR/1"]
    for seed, name in enumerate(names):
        write(name + "_{}", 2 if name == "b/1" else 1, seed)
    assert [(scene.name, scene.low) for scene in find_scenes(Path("set"), 4)] == [(name, None) for name in names]


def test_folders_named_for_a_split_and_a_resolution():
    for seed, split in enumerate(["train", "DIV2K_valid"]):
        write(split + "_HR/1_{}", 1, seed)
        write(split + "_LR/1_{}", 4, seed)
    write("test_LR/1_{}", 4)
    found = [[scene.low[0].parent.name for scene in scenes] for scenes in split_scenes(Path("set"), None, 4)]
    assert found == [["train_LR"], ["DIV2K_valid_LR"]]
