import argparse
import datetime
import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import stereosr_models as sm
from stereosr_models.checkpoints import published
from tests.support.shared import shared_file

FORMS = {
    "bare": torch.save,
    "params": lambda state, path: torch.save({"params": state}, path),
    "ema": lambda state, path: torch.save({"params": {k: -v for k, v in state.items()}, "params_ema": state}, path),
    "trainer": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, path
    ),
    "model": lambda state, path: torch.save({"model": state, "step": torch.tensor(3)}, path),
    "model_state_dict": lambda state, path: torch.save({"model_state_dict": state}, path),
    "nested": lambda state, path: torch.save({"params": {"rate": 0.1}, "model": {"state_dict": state}}, path),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_reads_every_form(small, tmp_path, form, dtype):
    saved = small("nafssr-t", scale=2, depth=3, cross_view_blocks=[1, 2]).to(dtype)
    FORMS[form](saved.state_dict(), tmp_path / "weights")
    model, views = sm.load(tmp_path / "weights"), torch.rand(1, 6, 3, 4)
    assert not model.training
    assert model.architecture == saved.architecture
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model(views), saved.float()(views))


def test_an_averaged_model(small):
    models = small(), small()
    averaged = torch.optim.swa_utils.AveragedModel(models[0])
    for model in models:
        averaged.update_parameters(model)
    torch.save({"model": averaged.state_dict()}, "w.pth")
    torch.testing.assert_close(sm.load("w.pth").intro.weight, (models[0].intro.weight + models[1].intro.weight) / 2)


@pytest.mark.parametrize("allowed", [[], [argparse.Namespace, np.dtype]])
@pytest.mark.parametrize("form", ["zip", "legacy", "numpy 1"])
def test_extras_are_skipped_and_the_safe_globals_stay(small, form, allowed):
    model, path = small(), Path("w.pth")
    extras = {
        "psnr": np.float64(23.5),
        "history": [np.arange(3), np.empty(0), np.random.get_state()],
        "args": argparse.Namespace(out=Path("runs"), rate=np.float32(1), at=datetime.datetime(2020, 1, 1)),
    }
    torch.save({"model": model.state_dict(), **extras}, path, _use_new_zipfile_serialization=form == "zip")
    if form == "numpy 1":
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    torch.save({"model": model.state_dict(), "args": argparse.Namespace(call=os.getcwd)}, "code.pth")
    with torch.serialization.safe_globals(allowed):
        before = set(torch.serialization.get_safe_globals())
        assert torch.equal(sm.load(path).intro.weight, model.intro.weight)
        with pytest.raises(sm.CheckpointError, match=r"pickled code .*getcwd"):
            sm.load("code.pth")
        assert set(torch.serialization.get_safe_globals()) == before


def test_a_named_size_brings_its_stochastic_depth(tmp_path):
    torch.save(sm.build("nafssr-s").state_dict(), tmp_path / "s.pth")
    assert sm.load(tmp_path / "s.pth").architecture["stochastic_depth"] == 0.1


def test_options_and_scale(checkpoint):
    assert sm.load(checkpoint, scale=4, pool_box=None).pool_box is None
    with pytest.raises(sm.CheckpointError, match="holds x4 weights, but x2"):
        sm.load(checkpoint, scale=2)


def test_leaves_the_random_state_alone(checkpoint):
    before = torch.get_rng_state()
    sm.load(checkpoint)
    assert torch.equal(torch.get_rng_state(), before)


def test_never_runs_pickled_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"params": MakesAFolder()}, tmp_path / "code.pth")
    with pytest.raises(sm.CheckpointError, match=r"pickled code .*mkdir"):
        sm.load(tmp_path / "code.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("form", ["params", "legacy", "safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_cut_file_is_damaged(small, tmp_path, form, kept):
    path = tmp_path / "weights"
    FORMS[form](small().state_dict(), path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(sm.CheckpointError, match="damaged"):
        sm.load(path)


def test_a_flipped_bit_is_damage(checkpoint):
    data = bytearray(checkpoint.read_bytes())
    data[data.index(sm.load(checkpoint).intro.weight.detach().numpy().tobytes())] ^= 1
    checkpoint.write_bytes(data)
    with pytest.raises(sm.CheckpointError, match="damaged"):
        sm.load(checkpoint)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: [1, 2], "no state dict"),
        (lambda state: {"fc.weight": torch.ones(2, 2)}, "not a checkpoint of a known network: it holds fc.weight"),
        (lambda state: {k: v for k, v in state.items() if k != "up.0.bias"}, "lacks up.0.bias"),
        (lambda state: state | {"head.weight": torch.ones(1)}, "no place for: head.weight"),
        (lambda state: state | {"intro.bias": torch.ones(9)}, r"intro.bias has shape \(9,\), not \(8,\)"),
        (lambda state: state | {"up.0.weight": torch.ones(1, 8, 3, 3)}, "not a checkpoint of a known network"),
        (lambda state: state | {"intro.bias": torch.ones(8) / 0}, "intro.bias holds values that are not finite"),
        (lambda state: state | {"intro.bias": torch.ones(8).long()}, "intro.bias .* floating-point"),
    ],
)
def test_unusable_contents_name_the_cause(small, tmp_path, change, cause):
    torch.save(change(small().state_dict()), tmp_path / "weights.pth")
    with pytest.raises(sm.CheckpointError, match=cause):
        sm.load(tmp_path / "weights.pth")


@pytest.mark.parametrize(("source", "scale"), [("absent.pth", None), ("nafssr-t", None), ("cvhssr-t", 3)])
def test_an_unknown_source_lists_the_published_names(source, scale):
    with pytest.raises(sm.CheckpointError, match=f"{source}.* neither a file nor .*cvhssr-t-x4"):
        sm.load(source, scale)


@pytest.fixture
def mirrored(server, checkpoint, monkeypatch):
    """A small checkpoint, published as cvhssr-t-x4."""
    data = checkpoint.read_bytes()
    weights = published.PUBLISHED["cvhssr-t-x4"]._replace(digest=hashlib.sha256(data).hexdigest())
    monkeypatch.setitem(published.PUBLISHED, "cvhssr-t-x4", weights)
    (server.folder / weights.file).write_bytes(data)
    return server.folder / weights.file


def test_a_name_downloads_once_and_again_if_the_cache_is_damaged(server, mirrored):
    for model in (sm.load("cvhssr-t"), sm.load("cvhssr-t", 4), sm.load("cvhssr-t-x4")):
        assert model.architecture["width"] == 8
    assert server.requests == ["/CVHSSR_Tx4.pth"]
    (cached,) = published.cache_folder().iterdir()
    cached.write_bytes(b"cut")
    sm.load("cvhssr-t")
    assert cached.read_bytes() == mirrored.read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda path: os.truncate(path, 100), "100 bytes with hash"), (os.remove, "download .*404")]
)
def test_a_bad_download_is_not_cached(mirrored, spoil, cause):
    spoil(mirrored)
    with pytest.raises(sm.CheckpointError, match=cause):
        sm.load("cvhssr-t")
    assert not list(published.cache_folder().glob("*"))


def test_git_blob_id_is_that_of_git():
    assert published.git_blob_id(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"


@pytest.mark.parametrize("scale", [2, 4])
def test_the_published_files_pass_their_hash(server, scale):
    file = shared_file(f"data/weights/CVHSSR_Tx{scale}.pth")
    (server.folder / file.name).write_bytes(file.read_bytes())
    assert sm.load("cvhssr-t", scale).architecture == sm.build("cvhssr-t", scale).architecture
