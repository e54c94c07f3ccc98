import pytest
import torch
from hypothesis import given

from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64, normal
from tests.support.cases import epipolar_inputs, precisions, shapes


@precisions
@given(shape=shapes(channels=(5, 48, 64, 96, 180), height=2, width=100))
def test_matches_float64(device, dtype, autocast, shape):
    torch.manual_seed(0)
    check_against_float64(ops.epipolar_attention, epipolar_inputs(shape), device, dtype, autocast)


@pytest.mark.parametrize(("channels", "width"), [(48, 601), (320, 20)])
def test_stacked_views_across_many_tiles(device, emulated, channels, width):
    width = min(width, 131) if emulated else width
    inputs = {"queries": normal(2, channels, 1, width), "values": normal(2, channels, 1, width)}
    check_against_float64(ops.stacked_epipolar_attention, inputs, device)


@pytest.mark.parametrize("channels", [48, 96, 180, 208])
def test_channel_splits_in_half_precision(device, channels):
    check_against_float64(ops.epipolar_attention, epipolar_inputs((1, channels, 1, 35)), device, torch.float16)


def test_row_and_column_maxima_thousands_apart(device, emulated):
    """One channel lifts a corner of the scores by 4096, so a shift shared by both softmaxes would underflow."""
    width = 100 if emulated else 300
    inputs = epipolar_inputs((1, 16, 1, width))
    for name, position in (("q_left", width - 10), ("q_right", 7)):
        inputs[name][:, 0] = 0
        inputs[name][:, 0, :, position] = 128
    # float32 spaces scores near 4096 by 2**-11, which bounds what any float32 softmax can do.
    check_against_float64(ops.epipolar_attention, inputs, device, slack=50)
