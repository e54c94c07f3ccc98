import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels import ops
from tests.support.accuracy import TOLERANCE, check_against_float64, normal
from tests.support.cases import dense_inputs, precisions, shapes


@precisions
@given(
    shape=shapes(channels=(1, 3, 16, 45, 70), height=14, width=30),
    outputs=st.sampled_from([1, 3, 32, 45, 100]),
    groups=st.sampled_from([1, 1, 4]),
    bias=st.booleans(),
    residual=st.booleans(),
)
def test_matches_float64(device, dtype, autocast, shape, outputs, groups, bias, residual):
    torch.manual_seed(0)
    check_against_float64(ops.conv3x3, dense_inputs(shape, outputs, groups, bias, residual), device, dtype, autocast)


def test_many_tiles_and_parts(device):
    check_against_float64(ops.conv3x3, dense_inputs((2, 52, 33, 70), 50, groups=2), device)


def test_rounding_stays_well_inside_the_tolerance():
    """With the textbook's points, 1 and 2, the error would be over this bound."""
    x, weight = normal(1, 180, 32, 32), normal(64, 180, 3, 3)
    exact = ops.conv3x3(x.double(), weight.double())
    assert (ops.conv3x3(x, weight) - exact).abs().max() < TOLERANCE[torch.float32] / 4 * exact.abs().max()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"groups": 3}, "3 groups"), ({"groups": 2}, "the weight has shape"), ({"weight": normal(4, 8, 5, 5)}, "3, 3")],
)
def test_bad_arguments_name_the_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        ops.conv3x3(**dense_inputs((1, 8, 4, 4), 4) | change)
