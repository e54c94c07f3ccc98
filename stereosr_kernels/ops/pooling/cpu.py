import torch
from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu
from stereosr_kernels.native.memory import new_map
from stereosr_kernels.ops.pooling.arguments import WHOLE_IMAGE, BoxMean


def box_mean(out: Tensor, a: BoxMean) -> None:
    launch_cpu("box_mean", a.x.shape, x=a.x, out=out, out_height=out.shape[2], out_width=out.shape[3])


def image_sum(out: Tensor, x: Tensor) -> None:
    # Through float32, because a half-precision mean of small gradients underflows.
    mean = new_map(out, torch.float32)
    box_mean(mean, BoxMean(x, WHOLE_IMAGE, WHOLE_IMAGE, x.dtype))
    torch.mul(mean, x.shape[2] * x.shape[3], out=out)
