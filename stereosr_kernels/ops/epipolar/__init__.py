"""Attention between the two views along each image row. The score matrix never reaches memory.

Back ends provide the following. `out`, `grad` and the two gradients are stacked maps of dtype `a.dtype`, and `log_sums`
holds each query's base-2 log of its softmax denominator, 2N x H x W in float32.
    attend(projected, out, log_sums, a)     `projected` is None without a weight; with one, `out` may be None
    gradients(query_grad, value_grad, grad, out, log_sums, a)
"""

from collections.abc import Collection

import torch
from torch import Tensor

from stereosr_kernels.ops import pointwise
from stereosr_kernels.ops.epipolar import reference
from stereosr_kernels.ops.epipolar.arguments import Epipolar, bare
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import Shared, dense, new_map, per_view


def epipolar_attention(q_left: Tensor, q_right: Tensor, v_left: Tensor, v_right: Tensor) -> tuple[Tensor, Tensor]:
    """Per image row, with `S = q_left q_right^T / sqrt(C)`: `(softmax(S) v_right, softmax(S^T) v_left)`.

    All four inputs and both results are N x C x H x W.
    """
    dtype = compute_dtype(q_left, q_right, v_left, v_right)
    stacked = operator(bare([q_left, q_right], [v_left, v_right], dtype))
    for_left, for_right = stacked.split([q_left.shape[0]] * 2)
    return for_left, for_right


def stacked_epipolar_attention(
    queries: Tensor,
    values: Tensor,
    weight: Shared | None = None,
    bias: Shared | None = None,
    *,
    scale: Shared | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`epipolar_attention` with the left views in the first half of each batch and the right views in the second.

    With a C x C `weight`, the same kernel goes on to `residual + scale * conv1x1(attention)`, as `pointwise_conv2d`.
    """
    weights, biases, scales = per_view(weight, bias, scale)
    dtype = compute_dtype(queries, values, *weights)
    return operator(Epipolar([queries], [values], dtype, weights, biases, scales, residual, torch.is_grad_enabled()))


def forward(a: Epipolar, outputs: list[Tensor]) -> None:
    out = outputs[-2] if a.stores_attention() else None
    kernels(__name__, a.x).attend(outputs[0] if a.weight else None, out, outputs[-1], a)


def backward(a: Epipolar, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    gradients: Gradients = {}
    if not a.stores_attention():
        outputs = (attention := bare(a.queries, a.values, a.dtype)).new_outputs()
        forward(attention, outputs)
    out, log_sums = dense(outputs[0]), outputs[1].contiguous()
    through = "queries" in wanted or "values" in wanted
    if a.weight:
        gradients = pointwise.backward(a.projection(out), grad, [], [*wanted, "x"] if through else wanted)
        if not through:
            return gradients
        grad = gradients["x"]
    query_grad, value_grad = new_map(out, a.dtype), new_map(out, a.dtype)
    kernels(__name__, a.x).gradients(query_grad, value_grad, grad.to(a.dtype), out, log_sums, a)
    return gradients | {"queries": query_grad, "values": value_grad}


operator = Operator(
    Definition("epipolar_attention", Epipolar, reference.epipolar_attention, forward, backward, kept_outputs=2)
)
