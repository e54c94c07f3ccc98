from torch import Tensor

from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.runtime.native import launch_cpu


def _launch(kernel: str, a: Epipolar, **tensors: Tensor) -> None:
    q_left, q_right, v_left, v_right = a.operands()
    operands = {"q_left": q_left, "q_right": q_right, "v_left": v_left, "v_right": v_right}
    launch_cpu(kernel, q_left.shape, dtype=a.dtype, **operands, **tensors)


def attend(out: Tensor, log_sums: Tensor, a: Epipolar) -> None:
    _launch("epipolar", a, out=out, log_sums=log_sums)


def gradients(query_grad: Tensor, value_grad: Tensor, grad: Tensor, out: Tensor, log_sums: Tensor, a: Epipolar) -> None:
    _launch(
        "epipolar_gradients", a, query_grad=query_grad, value_grad=value_grad, grad=grad, out=out, log_sums=log_sums
    )
