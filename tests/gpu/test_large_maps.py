"""Offsets past 2^31 elements. Only the last programs of each grid run, so the maps' pages are mostly never touched."""

import mmap

import pytest
import torch

import stereosr_kernels as sk
from benchmarks.emulation.interpreter import interpreted
from stereosr_kernels.ops import epipolar, gate, mlp, norm, pointwise, window
from stereosr_kernels.ops.epipolar import gpu as epipolar_gpu
from stereosr_kernels.ops.gate import gpu as gate_gpu
from stereosr_kernels.ops.mlp import gpu as mlp_gpu
from stereosr_kernels.ops.norm import gpu as norm_gpu
from stereosr_kernels.ops.pointwise import gpu as pointwise_gpu
from stereosr_kernels.ops.window import gpu as window_gpu
from tests.support.accuracy import normal

HALF = torch.float16
CHANNELS, HEIGHT, WIDTH = 64, 1, 128
MANY = 2**31 // (CHANNELS * HEIGHT * WIDTH) + 2


def zeros(images, channels=CHANNELS, dtype=HALF):
    count = images * HEIGHT * WIDTH * channels
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(images, HEIGHT, WIDTH, channels).permute(0, 3, 1, 2)


def random_ends(images):
    """A map in which only the last image of each view is not zero."""
    x = zeros(images)
    x[images // 2 - 1], x[-1] = normal(2, CHANNELS, HEIGHT, WIDTH)
    return x


def parameter(*shape):
    return list(normal(2, *shape, scale=0.3).half())


def run_norm(x, out):
    a = norm.LayerNorm(x, parameter(CHANNELS), parameter(CHANNELS), 1e-6, HALF)
    norm_gpu.layer_norm2d(out, a)
    return [out]


def run_pointwise(x, out):
    weight, vector = parameter(CHANNELS, CHANNELS), parameter(CHANNELS)
    a = pointwise.Pointwise(x, [], [], 0.0, x, x, weight, vector, vector, x, HALF)
    x_grad, gain_grad = zeros(len(x)), zeros(len(x))
    pointwise_gpu.pointwise_conv2d(out, a)
    pointwise_gpu.gain_gradients(x_grad, gain_grad, x, a)
    return [out, x_grad, gain_grad]


def run_gate(x, out):
    normed = parameter(CHANNELS), parameter(CHANNELS), 1e-6
    hidden = 2 * CHANNELS
    a = gate.NormGate(x, *normed, parameter(hidden, CHANNELS), [], parameter(hidden, 1, 3, 3), [], "simple", HALF)
    gate_gpu.norm_gate(out, a)
    hidden_grad = zeros(len(x), hidden)
    gate_gpu.norm_gate(hidden_grad, a, x)
    return [out, hidden_grad]


def run_attention(x, out):
    a, lse = epipolar.bare([x], [x], HALF), zeros(len(x), 1, torch.float32)
    query_grad, value_grad = zeros(len(x)), zeros(len(x))
    epipolar_gpu.epipolar_attention(None, out, lse, a)
    epipolar_gpu.gradients(query_grad, value_grad, x, out, lse, a)
    # The queries' gradient also needs sums for the left view, which lie outside the programs that run.
    return [out, value_grad]


def run_mlp(x, out):
    weight, vector = parameter(CHANNELS, CHANNELS), parameter(CHANNELS)
    mlp_gpu.norm_mlp(out, mlp.NormMlp(x, vector, vector, 1e-5, weight, vector, weight, vector, x, HALF))
    return [out]


def run_window(x, out):
    qkv, qkv_grad = zeros(len(x), 3 * CHANNELS), zeros(len(x), 3 * CHANNELS)
    qkv[-1] = normal(3 * CHANNELS, HEIGHT, WIDTH)
    a = window.WindowAttention(qkv, [normal(31, 1)], 1, 16, 0, 3, 0, 7, 31, 0.125, HALF)
    lse = zeros(len(x), 1, torch.float32)
    window_gpu.window_attention(out, lse, a)
    window_gpu.gradients(qkv_grad, x, out, lse, a, with_table=False)
    return [out, qkv_grad]


@pytest.mark.parametrize("run", [run_norm, run_pointwise, run_gate, run_attention, run_mlp, run_window])
def test_the_last_image_of_a_huge_batch_matches_that_of_a_small_one(run):
    def last_images(images):
        torch.manual_seed(0)
        with sk.backend("gpu"), interpreted(programs=slice(-10, None)):
            return [result[-1].clone() for result in run(random_ends(images), zeros(images))]

    for huge, small in zip(last_images(MANY), last_images(2), strict=True):
        assert small.any()
        assert torch.equal(huge, small)
