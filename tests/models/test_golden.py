"""The networks against outputs and gradients of the released code."""

import json
import runpy

import pytest
import torch
from safetensors.torch import load_file

import stereosr_models as sm
from tests.support.shared import shared_file

NETWORKS = ["cvhssr-t-x4", "cvhssr-t-x2", "cvhssr-s-x4", "nafssr-t-x4", "swinfsr-s-x4", "swinfsr-s-scam-x4"]


@pytest.mark.parametrize("name", NETWORKS)
def test_matches_the_released_code(name):
    record = json.loads(shared_file(f"golden/{name}.json").read_text())
    tensors = load_file(shared_file(f"golden/{name}.safetensors"))
    seeded = runpy.run_path(str(shared_file("golden/seeded.py")))
    if record["weights"] == "seeded":
        model = sm.build(
            name[:-3].removesuffix("-scam"), int(name[-1]), **{"cross_view": "scam"} if "scam" in name else {}
        ).eval()
        model.load_state_dict({key: seeded["parameter"](key, shape) for key, shape in record["parameters"].items()})
    else:
        model = sm.load(shared_file(record["weights"]))
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    assert shapes == record["parameters"] | record["buffers"]
    assert [key for key, _ in model.named_parameters()] == list(record["parameters"])

    loss = 0
    for side, result in zip(("left", "right"), model(tensors["left"].float(), tensors["right"].float()), strict=True):
        expected = tensors[f"sr_{side}"]
        assert (result - expected).abs().max() <= 1e-4 * (expected.max() - expected.min())
        loss = loss + (result * seeded["normal"](f"cotangent.{side}", list(result.shape))).sum()
    loss.backward()
    # SwinFSR's LeakyReLUs flip sign between float32 and float64, in plain PyTorch too.
    tolerance = 1e-2 if name.startswith("swinfsr") else 1e-3
    for key, parameter in model.named_parameters():
        if record["gradients"][key] is None:
            assert not parameter.requires_grad, key
            continue
        norm, probed = record["gradients"][key]
        gradient = parameter.grad.double()
        if norm < 1e-8:  # Centring over width removes this bias, so only rounding is left.
            assert gradient.norm() <= 1e-5 * record["gradients"][key.replace("bias", "weight")][0], key
            continue
        assert abs(gradient.norm() - norm) <= tolerance * norm, key
        probe = seeded["normal"](f"probe.{key}", list(parameter.shape))
        assert abs(torch.sum(gradient * probe) - probed) <= tolerance * norm, key
