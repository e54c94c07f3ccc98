"""Pixels whose channels are all equal, at the networks' own eps, which alone keeps their norm finite."""

import pytest
import torch

from stereosr_kernels import ops
from tests.support import cases
from tests.support.accuracy import check_against_float64

SHAPE, EPS = (2, 48, 2, 5), 1e-6


@pytest.mark.parametrize(
    ("op", "build"),
    [
        (ops.layer_norm2d, lambda: cases.layer_norm_inputs(SHAPE, eps=EPS)),
        (ops.pointwise_conv2d, lambda: cases.pointwise_inputs(SHAPE, 6, "norm", eps=EPS)),
        (ops.norm_gate, lambda: cases.norm_gate_inputs(SHAPE, 12, eps=EPS)),
        (ops.norm_mlp, lambda: cases.mlp_inputs(SHAPE, 12, eps=EPS)),
    ],
    ids=["norm", "pointwise", "gate", "mlp"],
)
def test_matches_float64(device, op, build):
    inputs = build()
    # Zero, since this eps would magnify the rounding of any other mean a thousand times.
    inputs["x"][..., ::2] = 0
    check_against_float64(op, inputs, device, torch.float32)
