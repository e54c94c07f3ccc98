"""Layers one channel wide. In float32 only: a lone gradient may cancel, which hides half precision's scale."""

import pytest

from stereosr_kernels import ops
from tests.support import cases
from tests.support.accuracy import check_against_float64


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (ops.pointwise_conv2d, lambda shape: cases.pointwise_inputs(shape, 1, "both")),
        (ops.norm_gate, lambda shape: cases.norm_gate_inputs(shape, 2, normalised=False)),
        (ops.norm_mlp, lambda shape: cases.mlp_inputs(shape, 1, normalised=False)),
    ],
    ids=["pointwise", "gate", "mlp"],
)
def test_matches_float64(device, op, inputs, channels):
    check_against_float64(op, inputs((2, channels, 3, 7)), device)
