"""Attention between the two views along each image row. The score matrix never reaches memory.

Back ends provide the following. `out`, `grad` and the two gradients are stacked maps of dtype `a.dtype`, and `log_sums`
holds each query's base-2 log of its softmax denominator, 2N x H x W in float32.
    attend(out, log_sums, a)
    gradients(query_grad, value_grad, grad, out, log_sums, a)
"""

from collections.abc import Collection

from torch import Tensor

from stereosr_kernels.ops.epipolar import reference
from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import dense, halves, new_map


def epipolar_attention(q_left: Tensor, q_right: Tensor, v_left: Tensor, v_right: Tensor) -> tuple[Tensor, Tensor]:
    """Per image row, with `S = q_left q_right^T / sqrt(C)`: `(softmax(S) v_right, softmax(S^T) v_left)`.

    All four inputs and both results are N x C x H x W.
    """
    dtype = compute_dtype(q_left, q_right, v_left, v_right)
    stacked = operator(Epipolar([q_left, q_right], [v_left, v_right], dtype))
    return halves(stacked)


def stacked_epipolar_attention(queries: Tensor, values: Tensor) -> Tensor:
    """`epipolar_attention` with the left views in the first half of each batch and the right views in the second."""
    return operator(Epipolar([queries], [values], compute_dtype(queries, values)))


def forward(a: Epipolar, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).attend(*outputs, a)


def backward(a: Epipolar, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    out, log_sums = outputs
    query_grad, value_grad = new_map(out, a.dtype), new_map(out, a.dtype)
    kernels(__name__, a.x).gradients(query_grad, value_grad, grad.to(a.dtype), dense(out), log_sums.contiguous(), a)
    return {"queries": query_grad, "values": value_grad}


operator = Operator(
    Definition("epipolar_attention", Epipolar, reference.epipolar_attention, forward, backward, keeps_outputs=True)
)
