import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import stereosr_models as sm
from stereosr_models.checkpoints.reading import read_checkpoint
from stereosr_models.cli import main

STORED = Path(__file__).with_name("stored")


def test_settings_that_leave_no_trace_in_weights_are_kept(small):
    model = small(pool_box=(3, 5), stochastic_depth=0.25)
    sm.save(model, "w.safetensors")
    assert sm.load("w.safetensors").architecture == model.architecture
    torch.testing.assert_close(load_file("w.safetensors"), dict(model.state_dict()), atol=0, rtol=0)


def test_a_flipped_bit_and_a_newer_version_are_named(small):
    sm.save(small(), "w.safetensors")
    with safe_open("w.safetensors", "pt") as file:
        record = json.loads(file.metadata()["stereosr"])
    save_file(load_file("w.safetensors"), "new.safetensors", {"stereosr": json.dumps(record | {"format": 99})})
    with pytest.raises(sm.CheckpointError, match="format version 99, which needs a newer"):
        sm.load("new.safetensors")
    data = bytearray(Path("w.safetensors").read_bytes())
    data[-8] ^= 1
    Path("w.safetensors").write_bytes(data)
    with pytest.raises(sm.CheckpointError, match="checksum"):
        sm.load("w.safetensors")


@pytest.mark.parametrize(
    ("name", "options", "wrapper"), [("cvhssr-t", {}, "params"), ("swinfsr-s", {"heads": 2, "layers": 2}, "state_dict")]
)
def test_export_in_the_released_layout(small, name, options, wrapper):
    model = small(name, **options)
    sm.save(model, "w.safetensors")
    assert main(["export", "w.safetensors", "-o", "w.pth"]) == 0
    exported = torch.load("w.pth", weights_only=True)[wrapper]
    assert list(exported) == list(model.state_dict())
    torch.testing.assert_close(exported, dict(model.state_dict()), atol=0, rtol=0)


def test_export_averages_and_never_overwrites(small, capsys):
    models = {"a": small(), "b": small(), "wide": small(width=12)}
    for name, model in models.items():
        sm.save(model, name)
    assert main(["export", "a", "b", "-o", "mean.safetensors"]) == 0
    expected = {key: (value + models["b"].state_dict()[key]) / 2 for key, value in models["a"].state_dict().items()}
    torch.testing.assert_close(dict(sm.load("mean.safetensors").state_dict()), expected)
    assert main(["export", "a", "wide", "-o", "other.safetensors"]) == main(["export", "a", "-o", "b"]) == 1
    assert "never overwritten" in capsys.readouterr().err


def test_a_run_stored_in_version_1_opens_whole_and_resumes(tmp_path):
    """The stored run was stopped after 2 of its 4 steps; `model.safetensors` is where it led."""
    shutil.copytree(STORED / "version-1", "stored")
    before = read_checkpoint(tmp_path / "stored/run/checkpoint.safetensors")
    assert before.training["step"] == 2
    assert len(before.training_tensors) == 2 * len(before.weights) + 1
    result = sm.train(
        "stored/scenes", "nafssr-t", out="stored/run", scale=2, width=4, depth=1, patch=(4, 6), batch=2, steps=4
    )
    expected = sm.load("stored/model.safetensors")
    assert sm.load(result).architecture == expected.architecture
    pair = torch.rand(1, 6, 5, 7)
    torch.testing.assert_close(sm.load(result)(pair), expected(pair), atol=1e-4, rtol=0)
