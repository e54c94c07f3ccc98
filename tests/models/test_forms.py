"""Eye order, through every form of input and output, and whole folders."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import stereosr_models as sm
from stereosr_models.cli import main
from stereosr_models.cli import upscale as command
from stereosr_models.media.forms import FORMS, LAYOUTS
from tests.support.scenes import bilinear_network, pixels, save

DARK, BRIGHT = 60, 200
LEFT, RIGHT = (np.full((16, 32, 3), level, np.uint8) for level in (DARK, BRIGHT))


def upscale(*paths, **options):
    return sm.upscale(*paths, **{"output": "out", "weights": bilinear_network()} | options)


def save_mpo(name, *frames):
    return save(frames[0], Path(name), "MPO", save_all=True, append_images=[Image.fromarray(f) for f in frames[1:]])


def write(form, left=LEFT, right=RIGHT):
    """The arguments for a pair stored in this form."""
    if form == "files":
        return [save(left, Path("a_L.png")), save(right, Path("a_R.png"))], {}
    if form == "mpo":
        return [save_mpo("a.mpo", left, right)], {}
    if form in ("jps", "pns"):
        return [save(np.hstack([right, left]), Path(f"a.{form}"), "JPEG" if form == "jps" else "PNG")], {}
    axis, step = FORMS[form].axis, 2 if form.startswith("half") else 1
    views = [view[:, ::step] if axis else view[::step] for view in (left, right)]
    return [save(np.concatenate(views, axis), Path("a.png"))], {"layout": form}


def eyes(form):
    """The mean level that each eye sees in the output."""
    if form == "files":
        views = [pixels("out/a_L.png"), pixels("out/a_R.png")]
    elif form == "mpo":
        with Image.open("out/a.mpo") as image:
            assert {entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]} == {
                "Multi-Frame Image: (Disparity)"
            }
            views = [(image.seek(frame), np.array(image))[1] for frame in range(2)]
    elif form in ("jps", "pns"):
        views = np.hsplit(pixels(f"out/a.{form}"), 2)[::-1]
    elif form == "anaglyph":
        views = np.dsplit(pixels("out/a.png"), [1])
    else:
        views = (np.hsplit if form.endswith("side-by-side") else np.vsplit)(pixels("out/a.png"), 2)
    size = {"half-side-by-side": (32, 32), "half-over-under": (16, 64)}.get(form, (32, 64))
    assert [view.shape[:2] for view in views] == [size] * 2
    return [round(view.mean()) for view in views]


@pytest.mark.parametrize("target", [None, *FORMS])
@pytest.mark.parametrize("source", [form for form in FORMS if form != "anaglyph"])
def test_each_eye_keeps_its_view(source, target):
    paths, options = write(source)
    upscale(*paths, form=target, **options)
    assert eyes(target or source) == [DARK, BRIGHT]


@pytest.mark.parametrize("source", ["files", "side-by-side", "jps"])
def test_swapped_eyes_are_put_right(source):
    paths, options = write(source, RIGHT, LEFT)
    upscale(*paths, form="anaglyph", swap_eyes=True, **options)
    assert eyes("anaglyph") == [DARK, BRIGHT]


def test_two_files_keep_their_own_views_when_swapped():
    upscale(*write("files")[0], swap_eyes=True)
    assert eyes("files") == [DARK, BRIGHT]


def test_an_odd_picture_loses_its_middle_column():
    upscale(save(np.hstack([LEFT, 0 * LEFT[:, :1], RIGHT]), Path("a.png")), layout="side-by-side")
    assert eyes("side-by-side") == [DARK, BRIGHT]


def test_a_layout_overrides_a_suffix():
    upscale(save(np.vstack([RIGHT, LEFT]), Path("a.pns"), "PNG"), layout="over-under", form="anaglyph")
    assert eyes("anaglyph") == [DARK, BRIGHT]


def test_in_a_folder_a_tag_counts_for_more_than_a_name():
    save_mpo("in/turn_left.jpg", LEFT, RIGHT)
    assert [outcome.outputs for outcome in upscale("in")] == [(Path("out/turn_left.mpo"),)]


def test_a_deep_tiff_alone_is_one_view():
    tifffile.imwrite("a.tif", np.zeros((4, 4, 2), np.uint16), photometric="minisblack", extrasamples=["unassalpha"])
    with pytest.raises(ValueError, match=r"a\.tif holds one view"):
        upscale("a.tif")


def test_a_preview_is_not_an_eye():
    with pytest.raises(ValueError, match="previews or maps"):
        upscale(save_mpo("phone.jpg", LEFT, LEFT[:8, :16]))
    upscale(save_mpo("a.jpg", LEFT, LEFT[:8, :16], RIGHT))
    assert eyes("mpo") == [DARK, BRIGHT]


def test_the_command_offers_every_form():
    assert tuple(command._LAYOUTS) == LAYOUTS
    for form in FORMS:
        assert main(["upscale", "absent", "-o", "out", "--form", form]) == 1


PAIRS = [
    ("a_L.png", "a_R.png"),
    ("b-left.JPG", "b-right.JPG"),
    ("scene/im0.png", "scene/im1.png"),
    ("image_2/000.png", "image_3/000.png"),
    ("my photos/é.l.bmp", "my photos/é.r.bmp"),
]


def fill_folder():
    for left, right in PAIRS:
        save(LEFT, Path("in", left))
        save(RIGHT, Path("in", right))
    Path("in/._a_L.png").write_bytes(b"resource fork")


def test_a_folder_is_mirrored():
    fill_folder()
    assert len(upscale("in")) == len(PAIRS)
    for pair in PAIRS:
        assert [round(pixels(Path("out", name).with_suffix(".png")).mean()) for name in pair] == [DARK, BRIGHT]


def test_a_folder_in_another_form_is_named_by_scene():
    fill_folder()
    names = {str(outcome.outputs[0]) for outcome in upscale("in", form="pns")}
    assert names == {f"out/{name}.pns" for name in ("a", "b", "scene", "000", "my photos/é")}


def test_two_folders_are_paired_by_name():
    for name in ("1.png", "2.png"):
        save(LEFT, Path("cam0", name))
    save(RIGHT, Path("cam1/2.jpg"))
    with pytest.raises(sm.UpscaleError, match=r"1 of 2 failed: cam0/1\.png has no right view"):
        upscale("cam0", "cam1")
    assert [round(pixels(f"out/2_{eye}.png").mean()) for eye in "LR"] == [DARK, BRIGHT]


def test_bad_files_do_not_stop_the_rest():
    fill_folder()
    Path("in/a_R.png").write_bytes(b"damaged")
    save(LEFT, Path("in/lonely_L.png"))
    save(LEFT, Path("in/mono.png"))
    for name in ("c.jps", "c.pns"):
        save(np.hstack([RIGHT, LEFT]), Path("in", name), "PNG")
    with pytest.raises(sm.UpscaleError) as raised:
        upscale("in", form="anaglyph")
    errors = " | ".join(outcome.error for outcome in raised.value.outcomes if outcome.error)
    for cause in ("a_R.png is not a picture", "has no right view", "mono.png holds one view", "would both be written"):
        assert cause in errors
    assert len(list(Path("out").rglob("*.png"))) == len(PAIRS)


def test_a_restart_redoes_only_what_changed():
    fill_folder()
    save_mpo("in/c.mpo", LEFT, RIGHT)
    model = bilinear_network()

    def redone(**options):
        outcomes = upscale("in", output="in/out", weights=model, **options)
        return [outcome.outputs[0].name for outcome in outcomes if not outcome.already_done]

    assert len(redone()) == 6
    assert redone() == []
    save(RIGHT, Path("in/a_L.png"))
    Path("in/out/scene/im1.png").unlink()
    assert redone(overwrite=True) == ["a_L.png", "im0.png"]
    assert len(redone(flips=True)) == 6
    model.up[0].bias.data += 0.01
    assert len(redone(flips=True)) == 6


def test_no_job_overwrites_the_input_of_another():
    save(np.hstack([RIGHT, LEFT]), Path("in/a.pns"), "PNG")
    files = save(LEFT, Path("in/a_L.png")), save(RIGHT, Path("in/a_R.png"))
    before = [path.read_bytes() for path in files]
    with pytest.raises(sm.UpscaleError, match=r"2 of 2 failed: .* is an input"):
        upscale("in", output="in", form="files")
    assert [path.read_bytes() for path in files] == before


def test_a_file_that_is_no_earlier_result_is_never_replaced():
    save(LEFT, Path("a_L.jpg")), save(RIGHT, Path("a_R.jpg"))
    before = save(RIGHT, Path("a_L.png")).read_bytes()
    with pytest.raises(sm.UpscaleError, match=r"a_L\.png exists and is not an untouched earlier result"):
        upscale("a_L.jpg", "a_R.jpg", output=".")
    assert Path("a_L.png").read_bytes() == before


def test_a_cameras_flat_copy_of_each_shot_is_passed_over():
    save(LEFT, Path("in/DSCF0001.JPG"), "JPEG")
    save_mpo("in/DSCF0001.MPO", LEFT, RIGHT)
    assert [outcome.outputs for outcome in upscale("in")] == [(Path("out/DSCF0001.mpo"),)]


def test_an_unwritable_folder_is_refused_before_any_work(monkeypatch):
    fill_folder()
    monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(ValueError, match="cannot write to"):
        upscale("in")
