from torch import Tensor

from stereosr_kernels.ops.dense.arguments import Dense
from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import new_floats, partial_counts


def convolve(out: Tensor, a: Dense, transposed: bool) -> None:
    launch_cpu("dense", a.x.shape, out=out, outputs=out.shape[1], transposed=transposed, **a._asdict())


def weight_gradient(grad: Tensor, a: Dense) -> Tensor:
    outputs, inputs = a.weight[0].shape[:2]
    # Finishing a part costs as much as some hundreds of pixels.
    counts = partial_counts(a.x, 1, a.weight[0].numel(), least_pixels=2048)
    sums = new_floats(grad, counts["parts"], outputs, 3, 3, inputs)
    operands = {"x": a.x, "grad": grad, "sums": sums}
    launch_cpu("dense_weight_gradients", a.x.shape, outputs=outputs, groups=a.groups, **operands, **counts)
    return sums.sum(0).permute(0, 3, 1, 2)
