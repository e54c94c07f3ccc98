from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu, partial_counts
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.conv.arguments import Conv3x3


def conv3x3(out: Tensor, a: Conv3x3, transposed: bool = False) -> None:
    launch_cpu("conv3x3", a.x.shape, out=out, outputs=out.shape[1], transposed=transposed, **a._asdict())


def weight_gradient(grad_out: Tensor, a: Conv3x3) -> Tensor:
    outputs, inputs = a.weight[0].shape[:2]
    # Finishing a part costs as much as some hundreds of pixels.
    counts = partial_counts(a.x, 1, a.weight[0].numel(), least_pixels=2048)
    sums = new_floats(grad_out, counts["parts"], outputs, 3, 3, inputs)
    operands = {"x": a.x, "grad_out": grad_out, "sums": sums}
    launch_cpu("conv3x3_weight_gradients", a.x.shape, outputs=outputs, groups=a.groups, **operands, **counts)
    return sums.sum(0).permute(0, 3, 1, 2)
