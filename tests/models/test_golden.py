"""The networks against outputs and gradients of the released code."""

import json
import runpy

import pytest
import torch
from safetensors.torch import load_file

import stereosr_models as sm
from tests.support.shared import shared_file


@pytest.mark.parametrize("name", ["cvhssr-t-x4", "cvhssr-t-x2", "cvhssr-s-x4", "nafssr-t-x4"])
def test_matches_the_released_code(name):
    record = json.loads(shared_file(f"golden/{name}.json").read_text())
    tensors = load_file(shared_file(f"golden/{name}.safetensors"))
    seeded = runpy.run_path(str(shared_file("golden/seeded.py")))
    if record["weights"] == "seeded":
        model = sm.build(name[:-3], scale=int(name[-1])).eval()
        model.load_state_dict({key: seeded["parameter"](key, shape) for key, shape in record["parameters"].items()})
    else:
        model = sm.load(shared_file(record["weights"]))
    assert [(key, list(value.shape)) for key, value in model.state_dict().items()] == list(record["parameters"].items())

    loss = 0
    for side, result in zip(("left", "right"), model(tensors["left"].float(), tensors["right"].float()), strict=True):
        expected = tensors[f"sr_{side}"]
        assert (result - expected).abs().max() <= 1e-4 * (expected.max() - expected.min())
        loss = loss + (result * seeded["normal"](f"cotangent.{side}", list(result.shape))).sum()
    loss.backward()
    for key, parameter in model.named_parameters():
        norm, probed = record["gradients"][key]
        gradient = parameter.grad.double()
        assert abs(gradient.norm() - norm) <= 1e-3 * norm, key
        probe = seeded["normal"](f"probe.{key}", list(parameter.shape))
        assert abs(torch.sum(gradient * probe) - probed) <= 1e-3 * norm, key
