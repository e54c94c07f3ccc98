import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64
from tests.support.cases import large_kernel_inputs, precisions, shapes


@precisions
@given(
    shape=shapes(height=12, width=24),
    sides=st.sampled_from([(5, 7), (3, 5), (1, 9)]),
    dilation=st.integers(1, 4),
    views=st.sampled_from([1, 2]),
    bias=st.booleans(),
)
def test_matches_float64(device, dtype, autocast, shape, sides, dilation, views, bias):
    torch.manual_seed(0)
    inputs = large_kernel_inputs(shape, sides, dilation, views, bias)
    check_against_float64(ops.large_kernel_attention, inputs, device, dtype, autocast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_wide_pixels(device, dtype):
    check_against_float64(ops.large_kernel_attention, large_kernel_inputs((1, 200, 3, 5)), device, dtype)


def test_is_the_formula():
    a = large_kernel_inputs((1, 6, 20, 21))
    local = F.conv2d(a["x"], a["local_weight"], a["local_bias"], padding=2, groups=6)
    context = F.conv2d(local, a["dilated_weight"], a["dilated_bias"], padding=9, dilation=3, groups=6)
    torch.testing.assert_close(ops.large_kernel_attention(**a), a["x"] * F.conv2d(context, a["weight"], a["bias"]))


def test_the_weight_must_keep_the_channels():
    with pytest.raises(ValueError, match="must keep 6 channels"):
        ops.large_kernel_attention(**large_kernel_inputs((1, 6, 2, 2)) | {"weight": torch.ones(5, 6), "bias": None})
