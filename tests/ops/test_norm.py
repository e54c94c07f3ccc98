import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64
from tests.support.cases import epsilons, layer_norm_inputs, precisions, shapes


@precisions
@given(shape=shapes(channels=(5, 48, 64, 180, 300)), views=st.sampled_from([1, 2]), eps=epsilons)
def test_matches_float64(device, dtype, autocast, shape, views, eps):
    torch.manual_seed(0)
    check_against_float64(ops.layer_norm2d, layer_norm_inputs(shape, views, eps), device, dtype, autocast)


def test_keeps_the_variance_beside_a_large_mean(device):
    inputs = layer_norm_inputs((2, 50, 3, 7), eps=1e-6)
    inputs["x"] += 50
    check_against_float64(ops.layer_norm2d, inputs, device)


def test_the_result_can_be_narrower(device):
    def narrow(**inputs):
        wanted = torch.float64 if inputs["x"].dtype == torch.float64 else torch.bfloat16
        result = ops.layer_norm2d(**inputs, dtype=wanted)
        assert result.dtype == wanted
        return result

    check_against_float64(narrow, layer_norm_inputs((2, 20, 3, 7), views=2), device, torch.bfloat16, autocast=True)
    with pytest.raises(TypeError, match="cannot turn"):
        ops.layer_norm2d(**layer_norm_inputs((2, 20, 3, 7)), dtype=torch.int32)
