"""The mended interpreter notices what the stock one misses."""

import pytest
import torch
import triton.language as tl

from benchmarks.emulation import emulated_gpu
from benchmarks.emulation.interpreter import interpreted
from stereosr_kernels import ops
from stereosr_kernels.precision import tf32
from stereosr_kernels.triton_utils.launch import Config, kernel, launch
from tests.support import cases
from tests.support.accuracy import check_against_float64, normal


@kernel
def _square(out, x, count: tl.int32, FILL: tl.constexpr):
    index = tl.arange(0, 16)
    values = tl.load(x + index, index < count, other=FILL)
    tl.store(out + index, values * values, index < count)


def square(x, count, fill=0.0):
    out = torch.empty_like(x)
    with interpreted():
        launch(_square, 1, Config({"FILL": fill}), out=out, x=x, count=count)
    return out


def test_bfloat16_rounds_as_torch_does():
    x = normal(11).bfloat16()
    assert torch.equal(square(x, 11), x * x)


def test_an_overrun_is_an_error():
    with pytest.raises(IndexError, match="outside its tensors"):
        square(normal(11), 12)


def test_an_undefined_masked_load_is_an_error():
    with pytest.raises(ValueError, match="without `other`"):
        square(normal(11), 11, None)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (ops.pointwise_conv2d, lambda: cases.pointwise_inputs((2, 48, 2, 5), 48, "norm", views=2)),
        (ops.norm_gate, lambda: cases.norm_gate_inputs((1, 48, 2, 5), 96, "gelu")),
        (ops.epipolar_attention, lambda: cases.epipolar_inputs((1, 48, 1, 20))),
    ],
    ids=["pointwise", "gate", "attention"],
)
def test_tf32_follows_torch(function, inputs):
    inputs = inputs()
    with emulated_gpu():
        check_against_float64(function, inputs, "cpu", gradients=False)
        with tf32(True):
            with pytest.raises(AssertionError, match="exceeds"):
                check_against_float64(function, inputs, "cpu", gradients=False)
            # TF32 has the digits of float16, and this is float16's tolerance.
            check_against_float64(function, inputs, "cpu", slack=200)
