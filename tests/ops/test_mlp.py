import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64
from tests.support.cases import LARGE_EPS, epsilons, mlp_inputs, precisions, shapes


@precisions
@given(
    shape=shapes(channels=(5, 48, 70, 180), height=4, width=30),
    hidden=st.sampled_from([3, 40, 96, 360]),
    normalised=st.booleans(),
    views=st.sampled_from([1, 2]),
    bias=st.booleans(),
    residual=st.booleans(),
    eps=epsilons,
)
@example(shape=(2, 48, 1, 7), hidden=40, normalised=True, views=2, bias=True, residual=False, eps=LARGE_EPS)
def test_matches_float64(device, emulated, dtype, autocast, shape, hidden, normalised, views, bias, residual, eps):
    torch.manual_seed(0)
    if emulated:
        shape, hidden = (2, min(shape[1], 70), 1, shape[3]), min(hidden, 40)
    inputs = mlp_inputs(shape, hidden, normalised, views, bias, residual, eps)
    check_against_float64(ops.norm_mlp, inputs, device, dtype, autocast)


@pytest.mark.parametrize(("channels", "hidden"), [(180, 360), (384, 1536)])
def test_swin_widths(device, emulated, channels, hidden):
    if emulated and channels > 192:
        channels, hidden = 200, 40
    # The backward pass is made of the pointwise kernels, which are slow to emulate at these widths.
    check_against_float64(ops.norm_mlp, mlp_inputs((1, channels, 3, 35), hidden), device, gradients=not emulated)


@pytest.mark.parametrize("channels", [96, 128, 180, 192])
def test_half_precision_over_several_tiles(device, channels):
    inputs = mlp_inputs((2, channels, 3, 45), 70, views=2)
    check_against_float64(ops.norm_mlp, inputs, device, torch.float16, autocast=True, gradients=False)


def test_gelu_far_from_zero(device):
    x, identity = torch.linspace(-12, 12, 1600).view(1, 16, 1, 100), torch.eye(16)
    result = ops.norm_mlp(x.to(device), identity.to(device), None, identity.to(device), None)
    torch.testing.assert_close(result.cpu().double(), torch.nn.functional.gelu(x.double()), atol=5e-7, rtol=3e-7)
