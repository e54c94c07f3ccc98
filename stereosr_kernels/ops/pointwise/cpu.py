from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu, partial_counts
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.pointwise.arguments import Pointwise
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.tensors import PerView


def keywords(a: Pointwise) -> dict[str, Any]:
    height, width = (1, 1) if a.pooled_gain is None else a.pooled_gain.shape[2:]
    return a._asdict() | {"pooled_height": height, "pooled_width": width}


def pointwise_conv2d(out: Tensor, a: Pointwise, transposed: bool = False, multiplier: Tensor | None = None) -> None:
    options = {"transposed": transposed, "multiplier": multiplier}
    launch_cpu("pointwise_conv2d", a.x.shape, out=out, outputs=out.shape[1], **options, **keywords(a))


def _rows(*parameters: PerView) -> list[Tensor]:
    """Each parameter that is present as views x values. Pairs are joined in one copy."""
    present = [parameter for parameter in parameters if parameter]
    if len(present[0]) == 1:
        return [parameter[0].view(1, -1) for parameter in present]
    joined = torch.cat([tensor.view(-1) for parameter in present for tensor in parameter])
    return [part.view(2, -1) for part in joined.split([2 * parameter[0].numel() for parameter in present])]


def weight_gradients(grad_out: Tensor, a: Pointwise, wanted: Collection[str]) -> Gradients:
    outputs, inputs = grad_out.shape[1], a.x.shape[1]
    counts = partial_counts(a.x, len(a.weight), outputs * inputs)
    products, sums = (
        new_floats(grad_out, *counts.values(), outputs, inputs),
        new_floats(grad_out, *counts.values(), outputs),
    )
    results = {"products": products, "sums": sums}
    launch_cpu(
        "pointwise_conv2d_weight_gradients",
        a.x.shape,
        grad_out=grad_out,
        outputs=outputs,
        **results,
        **counts,
        **keywords(a),
    )
    products, sums = products.sum(1), sums.sum(1)
    if not a.scale:
        return {"weight": products, "bias": sums}
    scale, weight, *bias = _rows(a.scale, a.weight, a.bias)
    gradients = {"weight": products * scale[:, :, None], "bias": sums * scale}
    if "scale" in wanted:
        gradients["scale"] = (products * weight.view_as(products)).sum(2)
        if bias:
            gradients["scale"].addcmul_(sums, bias[0])
    return gradients


def gain_gradients(x_grad: Tensor | None, gain_grad: Tensor, f_grad: Tensor, a: Pointwise) -> None:
    launch_cpu("gain_gradients", a.x.shape, grad_out=f_grad, x_grad=x_grad, gain_grad=gain_grad, **keywords(a))
