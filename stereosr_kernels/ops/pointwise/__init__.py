"""The 1x1 convolution, with what comes just before and after it. Below, f(x) is the input after its norm or gain.

Back ends provide
    project(out, a)
    project_back(out, grad, a)      out = (grad * scale) @ weight, the gradient of f(x)
    weight_gradients(grad, a, wanted)
                                    -> at least the wanted gradients of the weight, the bias and the scale
    gain_gradients(x_grad, gain_grad, f_grad, a)
                                    x_grad = f_grad * (gain + pooled_gain), gain_grad = f_grad * x

With P = grad^T f(x) and S = grad, each summed over a view's pixels, the weight's gradient is scale * P, the bias's is
scale * S, and the scale's is sum(P * weight) + S * bias. That needs no second projection and no division by the scale.
"""

from collections.abc import Collection

from torch import Tensor

from stereosr_kernels.ops import norm as norm_op
from stereosr_kernels.ops import pooling
from stereosr_kernels.ops.norm import NO_NORM, Norm
from stereosr_kernels.ops.pointwise import reference
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import Shared, new_map, per_view

_GAIN_FIELDS = {"x": "gain", "weight": "gain_weight", "bias": "gain_bias"}


def pointwise_conv2d(
    x: Tensor,
    weight: Shared,
    bias: Shared | None = None,
    *,
    norm: Norm = NO_NORM,
    gain: Tensor | None = None,
    gain_weight: Shared | None = None,
    gain_bias: Shared | None = None,
    pooled_gain: Tensor | None = None,
    scale: Shared | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + scale * conv1x1(f(x))`, where `f(x)` is `x`, `norm(x)` or `x * (gain + pooled_gain)`.

    `weight` is O x C or O x C x 1 x 1; `bias` and `scale` hold O values. `gain` has the size of `x`, and with a C x C
    `gain_weight` it first goes through a 1x1 convolution of its own. `pooled_gain` has the size of a `box_mean` of `x`,
    and each pixel reads the box around it. Under autocast a float32 residual keeps the result in float32.
    """
    norm_weights, norm_biases, weights, biases, scales, gain_weights, gain_biases = per_view(
        norm.weight, norm.bias, weight, bias, scale, gain_weight, gain_bias
    )
    source = x, norm_weights, norm_biases, norm.eps, gain, pooled_gain
    dtype = compute_dtype(x, *weights)
    return operator(Pointwise(*source, weights, biases, scales, residual, dtype, gain_weights, gain_biases))


def forward(a: Pointwise, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).project(outputs[0], a)


def evaluate(a: Pointwise) -> Tensor:
    """The result for packed arguments, for a fusion that recomputes its hidden map."""
    outputs = a.new_outputs()
    forward(a, outputs)
    return outputs[0]


def backward(a: Pointwise, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    if a.gain_weight:
        return _through_gain_projection(a, grad, wanted)
    gradients: Gradients = {}
    if any(name in wanted for name in ("weight", "bias", "scale")):
        gradients |= kernels(__name__, a.x).weight_gradients(grad, a, wanted)
    if any(name in wanted for name in ("x", "norm_weight", "norm_bias", "gain", "pooled_gain")):
        gradients |= _input_gradients(a, grad, wanted)
    return gradients


def _through_gain_projection(a: Pointwise, grad: Tensor, wanted: Collection[str]) -> Gradients:
    inner = {theirs: ours for theirs, ours in _GAIN_FIELDS.items() if ours in wanted}
    layer = a.gain_projection()
    gradients = backward(a.with_gain(evaluate(layer)), grad, [], [*wanted, "gain"] if inner else wanted)
    found = backward(layer, gradients["gain"], [], inner) if inner else {}
    return gradients | {ours: found[theirs] for theirs, ours in inner.items()}


def _input_gradients(a: Pointwise, grad: Tensor, wanted: Collection[str]) -> Gradients:
    f_grad = new_map(a.x, a.dtype if a.norm_weight or a.has_gain() else a.x.dtype)
    kernels(__name__, a.x).project_back(f_grad, grad, a)
    if a.norm_weight:
        return norm_op.backward(a.norm(), f_grad, [], wanted)
    if not a.has_gain():
        return {"x": f_grad}
    gradients = {"x": new_map(a.x, a.x.dtype), "gain": new_map(a.x, (a.x if a.gain is None else a.gain).dtype)}
    kernels(__name__, a.x).gain_gradients(gradients["x"], gradients["gain"], f_grad, a)
    if a.pooled_gain is not None and "pooled_gain" in wanted:
        gradients["pooled_gain"] = pooling.gather(gradients["gain"], a.pooled_gain)
    return gradients


operator = Operator(Definition("pointwise", Pointwise, reference.pointwise, forward, backward))
