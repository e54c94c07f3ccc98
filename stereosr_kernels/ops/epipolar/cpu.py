from torch import Tensor

from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import PerView


def _launch(kernel: str, a: Epipolar, **tensors: Tensor | PerView | None) -> None:
    queries, values = ([x.to(a.dtype) for x in maps] for maps in (a.queries, a.values))
    batch, *sizes = a.stacked_shape()
    launch_cpu(kernel, (batch // 2, *sizes), dtype=a.dtype, queries=queries, values=values, **tensors)


def attend(projected: Tensor | None, out: Tensor | None, log_sums: Tensor, a: Epipolar) -> None:
    layer = {"weight": a.weight, "bias": a.bias, "scale": a.scale}
    _launch("epipolar", a, projected=projected, out=out, log_sums=log_sums, residual=a.residual, **layer)


def gradients(query_grad: Tensor, value_grad: Tensor, grad: Tensor, out: Tensor, log_sums: Tensor, a: Epipolar) -> None:
    _launch(
        "epipolar_gradients", a, query_grad=query_grad, value_grad=value_grad, grad=grad, out=out, log_sums=log_sums
    )
