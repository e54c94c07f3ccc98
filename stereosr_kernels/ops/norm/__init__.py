"""LayerNorm over the channels of each pixel.

Back ends provide
    normalise(out, a)
    gradients(x_grad, grad, a) -> float32 sums of the weight's and the bias's gradient, each views x C
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from stereosr_kernels.ops.norm import reference
from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype, leading_size
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import Shared, new_map, per_view


class Norm(NamedTuple):
    """A LayerNorm for another op to apply to its input."""

    weight: Shared | None
    bias: Shared | None
    eps: float = 1e-6


NO_NORM = Norm(None, None)


def layer_norm2d(
    x: Tensor, weight: Shared, bias: Shared, eps: float = 1e-6, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with the biased statistics of each pixel's C channels.

    Like torch's own norms, it is not lowered by autocast: the result has the wider dtype of `x` and `weight`,
    unless `dtype` names another.
    """
    weights, biases = per_view(weight, bias)
    compute_dtype(x, *weights)
    leading_size("the norm's weight", weights, x)
    return operator(LayerNorm(x, weights, biases, eps, dtype or torch.promote_types(x.dtype, weights[0].dtype)))


def forward(a: LayerNorm, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).normalise(outputs[0], a)


def backward(a: LayerNorm, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    x_grad = new_map(a.x, a.x.dtype)
    weight_grad, bias_grad = kernels(__name__, a.x).gradients(x_grad, grad, a)
    return {"x": x_grad, "norm_weight": weight_grad, "norm_bias": bias_grad}


operator = Operator(Definition("layer_norm", LayerNorm, reference.layer_norm, forward, backward))
