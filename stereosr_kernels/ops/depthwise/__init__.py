"""The size-preserving depthwise convolution.

Back ends provide, for maps that all have dtype `a.dtype`,
    convolve(out, a, flipped)       flipped: with the taps reversed on both axes
    weight_gradients(grad, a)       -> float32 gradients of the weight, views x C x KH x KW, and the bias, views x C
"""

from collections.abc import Collection

from torch import Tensor

from stereosr_kernels.ops.depthwise import reference
from stereosr_kernels.ops.depthwise.arguments import Depthwise
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import Shared, new_map, per_view


def depthwise_conv2d(x: Tensor, weight: Shared, bias: Shared | None = None, dilation: int = 1) -> Tensor:
    """Filters each channel with its own kernel, padding with zeros to keep the size.

    `weight` is C x 1 x KH x KW with odd sides, and `bias` holds C values.
    """
    weights, biases = per_view(weight, bias)
    return operator(Depthwise(x, weights, biases, dilation, compute_dtype(x, *weights)))


def forward(a: Depthwise, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).convolve(outputs[0], a._replace(x=a.x.to(a.dtype)), flipped=False)


def backward(a: Depthwise, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    backend, grad = kernels(__name__, a.x), grad.to(a.dtype)
    gradients: Gradients = {}
    if "weight" in wanted or "bias" in wanted:
        gradients["weight"], gradients["bias"] = backend.weight_gradients(grad, a._replace(x=a.x.to(a.dtype)))
    if "x" in wanted:
        gradients["x"] = new_map(grad, a.dtype)
        backend.convolve(gradients["x"], a._replace(x=grad, bias=[]), flipped=True)
    return gradients


operator = Operator(Definition("depthwise", Depthwise, reference.depthwise, forward, backward))
