from typing import Any

from torch import Tensor

from stereosr_kernels.ops.pointwise.arguments import Pointwise, projection
from stereosr_kernels.runtime.native import launch_cpu, partial_counts
from stereosr_kernels.runtime.tensors import new_floats


def keywords(a: Pointwise) -> dict[str, Any]:
    height, width = (1, 1) if a.pooled_gain is None else a.pooled_gain.shape[2:]
    return a._asdict() | {"pooled_height": height, "pooled_width": width}


def project(out: Tensor, a: Pointwise, transposed: bool = False) -> None:
    launch_cpu("pointwise", a.x.shape, out=out, outputs=out.shape[1], transposed=transposed, **keywords(a))


def project_back(out: Tensor, grad: Tensor, a: Pointwise) -> None:
    project(out, projection(grad, a.weight, [], a.dtype)._replace(scale=a.scale), transposed=True)


def weight_gradients(grad: Tensor, a: Pointwise) -> tuple[Tensor, Tensor]:
    outputs, inputs = grad.shape[1], a.x.shape[1]
    counts = partial_counts(a.x, len(a.weight), outputs * inputs)
    products, sums = new_floats(grad, *counts.values(), outputs, inputs), new_floats(grad, *counts.values(), outputs)
    results = {"products": products, "sums": sums}
    launch_cpu("pointwise_weight_gradients", a.x.shape, grad=grad, outputs=outputs, **results, **counts, **keywords(a))
    return products.sum(1), sums.sum(1)


def gain_gradients(x_grad: Tensor, gain_grad: Tensor, f_grad: Tensor, a: Pointwise) -> None:
    launch_cpu("gain_gradients", a.x.shape, grad=f_grad, x_grad=x_grad, gain_grad=gain_grad, **keywords(a))
