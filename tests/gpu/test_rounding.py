"""What the kernels' own roundings do to a result, beyond the size of the largest error."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.emulation import emulated_gpu
from stereosr_kernels import ops
from stereosr_kernels.precision import tf32
from tests.support.accuracy import normal

CHANNELS = 16
IDENTITY = torch.eye(CHANNELS)


def shifted_right(x):
    """Uses only the tap that `norm_gate` reaches through a product."""
    taps = torch.zeros(CHANNELS, 1, 3, 3, dtype=x.dtype)
    taps[:, 0, 1, 0] = 1
    return ops.norm_gate(x, IDENTITY.to(x.dtype), depthwise_weight=taps, gate="none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_column_shift_is_exact(dtype):
    x = normal(1, CHANNELS, 2, 33).to(dtype)
    with emulated_gpu():
        assert torch.equal(shifted_right(x), F.pad(x, (1, -1)))


def test_tf32_rounds_to_nearest():
    x = normal(1, CHANNELS, 2, 33).sign() * (1 + 1000 * torch.rand(1, CHANNELS, 2, 33))
    # In this range float16 has the same digits, and breaks ties differently.
    x = (x.view(torch.int32) | 1).view(torch.float32)
    nearest = x.half().float()
    with emulated_gpu(), tf32(True):
        assert torch.equal(ops.pointwise_conv2d(x, IDENTITY), nearest)
        assert torch.equal(ops.pointwise_conv2d(IDENTITY[None, :, None], x[0, :, 0, :16]), nearest[..., :1, :16])
        assert torch.equal(shifted_right(x), F.pad(nearest, (1, -1)))


def test_by_default_convolutions_use_tf32_and_linear_layers_do_not():
    x = 1 + torch.rand(1, CHANNELS, 2, 33)
    with emulated_gpu(), tf32(False):
        torch.backends.cudnn.allow_tf32 = True
        assert torch.equal(ops.pointwise_conv2d(x, IDENTITY), x)
        assert not torch.equal(ops.pointwise_conv2d(x, IDENTITY[:, :, None, None]), x)


def test_tf32_keeps_infinities_and_every_nan():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000], dtype=torch.int32).view(torch.float32)
    x = torch.cat([nans, torch.tensor([torch.inf, -torch.inf, 0.0])]).view(1, 1, 1, -1)
    with emulated_gpu(), tf32(True):
        torch.testing.assert_close(ops.pointwise_conv2d(x, torch.ones(1, 1)), x, equal_nan=True)
