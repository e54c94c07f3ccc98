import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.emulation import emulated_gpu
from stereosr_kernels import ops
from tests.support.accuracy import check_against_float64, normal
from tests.support.cases import precisions, window_inputs


@precisions
@given(
    window=st.sampled_from([(1, 1), (3, 9), (4, 4), (5, 2), (6, 15), (7, 7), (8, 8)]),
    counts=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    heads=st.integers(1, 2),
    head_size=st.sampled_from([3, 10, 30, 32, 72]),
    data=st.data(),
)
def test_matches_float64(device, emulated, dtype, autocast, window, counts, heads, head_size, data):
    torch.manual_seed(0)
    shifts = st.tuples(st.integers(0, window[0] - 1), st.integers(0, window[1] - 1))
    options = {"roll": data.draw(shifts), "mask_shift": data.draw(st.none() | shifts)}
    batch = data.draw(st.integers(1, 2))
    if emulated and window[0] * window[1] > 16:
        batch, counts, heads = 1, (1, 1), 1
    inputs = window_inputs(batch, counts, window, heads, head_size, **options)
    check_against_float64(ops.window_attention, inputs, device, dtype, autocast)


@pytest.mark.parametrize("window", [(3, 9), (4, 4), (6, 15), (7, 7), (8, 8), (16, 16)])
def test_published_windows_with_colliding_table_rows(device, emulated, window):
    rows, columns = window
    options = {"roll": (rows // 2,) * 2, "mask_shift": (rows // 2, columns // 2), "table_stride": rows + columns - 1}
    counts, heads = ((1, 1), 1) if emulated and rows * columns > 32 else ((2, 2), 2)
    inputs = window_inputs(1, counts, window, heads, 30, **options)
    # Half precision has its own tiles, and they are the quicker ones to emulate.
    check_against_float64(ops.window_attention, inputs, device, torch.float16)
    if not emulated or rows * columns < 256:
        check_against_float64(ops.window_attention, inputs, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("head_size", [48, 128, 150])
def test_wide_heads(device, head_size, dtype):
    check_against_float64(ops.window_attention, window_inputs(1, (1, 1), (3, 6), 2, head_size), device, dtype)


@pytest.mark.parametrize("stride", [0, 1, 2, 7])
def test_any_table_stride_with_spare_rows(device, stride):
    inputs = window_inputs(1, (1, 2), (3, 3), 2, 4, roll=(2, 5), mask_shift=(1, 4), table_stride=stride)
    check_against_float64(ops.window_attention, inputs | {"bias_table": normal(40, 2)}, device)


@pytest.mark.parametrize("forbidden", [float("-inf"), -1e10])
def test_a_table_may_forbid_the_first_keys(device, forbidden):
    inputs = window_inputs(1, (1, 1), (1, 40), 1, 4)
    inputs["bias_table"][40:] = forbidden
    check_against_float64(ops.window_attention, inputs, device)


def test_the_gpu_sums_the_table_over_runs_of_windows(monkeypatch):
    pytest.importorskip("triton")
    # Two runs, of five windows and of four.
    monkeypatch.setattr("stereosr_kernels.triton_utils.tiling.BUSY_PROGRAMS", 1)
    with emulated_gpu():
        check_against_float64(ops.window_attention, window_inputs(3, (1, 3), (2, 2), 2, 4, roll=(1, 1)), "cpu")


def test_the_mask_is_finite_as_in_swin(device):
    """With scores in the hundreds, a masked key can still win."""
    inputs = window_inputs(1, (2, 2), (4, 4), 1, 16, roll=(2, 2), scale=16.0)
    # Scores of 200 have a float32 spacing of 2**-16, a hundred times that of ordinary ones.
    check_against_float64(ops.window_attention, inputs, device, slack=10)


def test_half_precision_gradients_when_keys_and_values_share_a_large_mean(device):
    """A delta taken from the rounded output would be several times as far off as torch."""
    inputs = window_inputs(1, (1, 1), (6, 15), 2, 30)
    inputs["qkv"] /= 4
    inputs["qkv"][:, 60:] += 2 * normal(120, 1, 1)
    check_against_float64(ops.window_attention, inputs, device, torch.bfloat16)


def test_reference_is_the_formula():
    inputs = window_inputs(1, (2, 2), (2, 3), 1, 4, roll=(1, 1), mask_shift=(1, 2), table_stride=4)
    qkv, table = inputs["qkv"].double(), inputs["bias_table"].double()
    result = ops.window_attention(**inputs | {"qkv": qkv, "bias_table": table})
    q, k, v = qkv[0].chunk(3)
    for y, x in itertools.product(range(4), range(6)):
        scores, values = [], []
        for key_y, key_x in itertools.product(range(y // 2 * 2, y // 2 * 2 + 2), range(x // 3 * 3, x // 3 * 3 + 3)):
            masked = (y >= 3) != (key_y >= 3) or (x >= 4) != (key_x >= 4)
            product = q[:, (y + 1) % 4, (x + 1) % 6] @ k[:, (key_y + 1) % 4, (key_x + 1) % 6]
            scores.append(product / 2 + table[(y - key_y + 1) * 4 + x - key_x + 2, 0] - 100 * masked)
            values.append(v[:, (key_y + 1) % 4, (key_x + 1) % 6])
        expected = torch.stack(scores).softmax(0) @ torch.stack(values)
        torch.testing.assert_close(result[0, :, (y + 1) % 4, (x + 1) % 6], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": (4, 3)}, "whole 4 x 3 windows"),
        ({"window": (0, 3)}, "from 1 to 1024"),
        ({"table_stride": 6}, "at least 17 rows"),
        ({"table_stride": -1}, "table stride of -1"),
        ({"bias_table": torch.ones(15, 5)}, "5 heads"),
        ({"roll": (-1, 0)}, "roll of"),
        ({"mask_shift": (0, 6)}, "mask shift of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        ops.window_attention(**window_inputs(1, (3, 2), (2, 3), 2, 4) | change)
