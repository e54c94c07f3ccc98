import torch
from torch import Tensor

from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import new_map


def average(out: Tensor, x: Tensor) -> None:
    launch_cpu("box_mean", x.shape, x=x, out=out, out_height=out.shape[2], out_width=out.shape[3])


def total(out: Tensor, x: Tensor) -> None:
    # Through float32, because a half-precision mean of small gradients underflows.
    mean = new_map(out, torch.float32)
    average(mean, x)
    torch.mul(mean, x.shape[2] * x.shape[3], out=out)
