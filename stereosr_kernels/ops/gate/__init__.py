"""LayerNorm, 1x1 convolution, depthwise 3x3 and gate in one pass: the wide hidden map never reaches memory.

Back ends provide
    norm_gate(out, a)
    gate_gradient(hidden_grad, projected, grad, a)
        recomputes the gate's input from `a.x`, and writes that input's gradient; `projected`, unless it is None,
        receives the 1x1 convolution's result
"""

from collections.abc import Collection

from torch import Tensor

from stereosr_kernels.ops import depthwise, pointwise
from stereosr_kernels.ops.gate import reference
from stereosr_kernels.ops.gate.arguments import NormGate
from stereosr_kernels.ops.norm import NO_NORM, Norm
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import Shared, per_view


def norm_gate(
    x: Tensor,
    weight: Shared,
    bias: Shared | None = None,
    *,
    norm: Norm = NO_NORM,
    depthwise_weight: Shared | None = None,
    depthwise_bias: Shared | None = None,
    gate: str = "simple",
) -> Tensor:
    """`gate(depthwise3x3(conv1x1(norm(x))))`. The norm and the depthwise step are optional.

    `weight` is D x C or D x C x 1 x 1, and `depthwise_weight` D x 1 x 3 x 3. With `a, b` the two halves of the D
    channels, the gate "simple" gives `a * b` and "gelu" gives `gelu(a) * b`; "none" keeps all D channels.
    """
    norm_weights, norm_biases, weights, biases, taps, tap_biases = per_view(
        norm.weight, norm.bias, weight, bias, depthwise_weight, depthwise_bias
    )
    dtype = compute_dtype(x, *weights)
    return operator(NormGate(x, norm_weights, norm_biases, norm.eps, weights, biases, taps, tap_biases, gate, dtype))


def forward(a: NormGate, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).norm_gate(outputs[0], a)


def backward(a: NormGate, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    with_taps = any(name.startswith("depthwise_") for name in wanted)
    projected = a.projection().new_outputs()[0] if with_taps else None
    if a.gate != "none":
        gated_grad, grad = grad, a.projection().new_outputs()[0]
        kernels(__name__, a.x).gate_gradient(grad, projected, gated_grad, a)
    elif projected is not None:
        pointwise.forward(a.projection(), [projected])
    gradients: Gradients = {}
    if projected is not None:
        stencil = depthwise.backward(a.stencil(projected), grad, [], ["weight"])
        del projected
        gradients = {"depthwise_weight": stencil["weight"], "depthwise_bias": stencil["bias"]}
    if all(name in gradients for name in wanted):
        return gradients
    if a.depthwise_weight:
        grad = depthwise.backward(a.stencil(grad), grad, [], ["x"])["x"]
    return gradients | pointwise.backward(a.projection(), grad, [], wanted)


operator = Operator(Definition("norm_gate", NormGate, reference.norm_gate, forward, backward))
