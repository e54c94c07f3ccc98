import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64
from tests.support.cases import pointwise_inputs, precisions, shapes


@precisions
@given(
    shape=shapes(),
    outputs=st.sampled_from([3, 17, 48, 96]),
    before=st.sampled_from([None, "norm", "gain", "global", "local", "both"]),
    views=st.sampled_from([1, 2]),
    extras=st.sets(st.sampled_from(["bias", "scale", "residual"])),
)
def test_matches_float64(device, dtype, autocast, shape, outputs, before, views, extras):
    torch.manual_seed(0)
    inputs = pointwise_inputs(shape, outputs, before, views, extras)
    check_against_float64(ops.pointwise_conv2d, inputs, device, dtype, autocast)


@pytest.mark.parametrize(("inputs", "outputs", "before"), [(180, 200, "norm"), (45, 180, None), (128, 130, "both")])
def test_many_outputs_in_half_precision(device, inputs, outputs, before):
    arguments = pointwise_inputs((2, inputs, 1, 5), outputs, before, 2, {"bias", "scale", "residual"})
    check_against_float64(ops.pointwise_conv2d, arguments, device, torch.float16, autocast=True)
