from torch import Tensor

from stereosr_kernels.runtime.native import launch_cpu


def average(out: Tensor, x: Tensor) -> None:
    launch_cpu("box_mean", x.shape, x=x, out=out, out_height=out.shape[2], out_width=out.shape[3])
