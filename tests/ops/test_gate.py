import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64
from tests.support.cases import LARGE_EPS, epsilons, norm_gate_inputs, precisions, shapes

FORMS = [("simple", True), ("simple", False), ("gelu", True), ("gelu", False), ("none", True)]


@precisions
@given(
    shape=shapes(),
    hidden=st.sampled_from([6, 34, 96, 128]),
    form=st.sampled_from(FORMS),
    normalised=st.booleans(),
    views=st.sampled_from([1, 2]),
    bias=st.booleans(),
    eps=epsilons,
)
@example(shape=(2, 16, 2, 7), hidden=6, form=FORMS[0], normalised=True, views=2, bias=True, eps=LARGE_EPS)
def test_matches_float64(device, dtype, autocast, shape, hidden, form, normalised, views, bias, eps):
    torch.manual_seed(0)
    inputs = norm_gate_inputs(shape, hidden, *form, normalised, views, bias, eps)
    check_against_float64(ops.norm_gate, inputs, device, dtype, autocast)


@pytest.mark.parametrize(("gate", "depthwise"), FORMS)
def test_seams_between_tiles(device, emulated, gate, depthwise):
    shape = (1, 48, 7, 33) if emulated else (1, 48, 19, 200)
    check_against_float64(ops.norm_gate, norm_gate_inputs(shape, 96, gate, depthwise), device)


def test_wide_layers(device, emulated):
    channels, hidden = (150, 140) if emulated else (320, 640)
    check_against_float64(ops.norm_gate, norm_gate_inputs((1, channels, 3, 5), hidden, "gelu"), device)


@pytest.mark.parametrize("channels", [96, 180, 208])
def test_channel_splits_in_half_precision(device, channels):
    inputs = norm_gate_inputs((2, channels, 1, 5), 34, "gelu", views=2)
    check_against_float64(ops.norm_gate, inputs, device, torch.float16)
