"""Means over boxes of pixels.

Back ends provide
    average(out, x)     the box is the one that gives `out` its size; `out` may have another dtype than `x`
    total(out, x)       the sum over each whole image
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.pooling import reference
from stereosr_kernels.ops.pooling.arguments import WHOLE_IMAGE, BoxMean
from stereosr_kernels.runtime import self_check
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels, on_gpu
from stereosr_kernels.runtime.checks import check_tensor
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import dense, new_map


def box_mean(x: Tensor, box: tuple[int, int] | None = None) -> Tensor:
    """The mean of every a x b box that fits in the image: N x C x (H - a + 1) x (W - b + 1).

    The box is clipped to the image. None means the whole image, and gives N x C x 1 x 1.
    """
    check_tensor("the input", x, x)
    height, width = box or (WHOLE_IMAGE, WHOLE_IMAGE)
    return operator(BoxMean(x, height, width, x.dtype))


def forward(a: BoxMean, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).average(outputs[0], a.x)


def backward(a: BoxMean, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    rows, columns = a.box()
    x_grad = new_map(a.x, a.x.dtype)
    if grad.shape[2:] == (1, 1):
        torch.div(grad.expand_as(x_grad), rows * columns, out=x_grad)
    else:
        kernels(__name__, a.x).average(x_grad, dense(F.pad(grad, (columns - 1, columns - 1, rows - 1, rows - 1))))
    return {"x": x_grad}


def gather(grad: Tensor, means: Tensor) -> Tensor:
    """The transpose of `reference.spread`: sums each pixel's gradient into the box that it read."""
    whole = BoxMean(grad, WHOLE_IMAGE, WHOLE_IMAGE, grad.dtype)
    # The caller's own self-check does not reach this kernel, which may not even be installed.
    if means.shape[2:] == (1, 1) and (not on_gpu(grad) or self_check.trusted(operator.definition, whole, False)):
        sums = new_map(means, means.dtype)
        kernels(__name__, grad).total(sums, grad)
        return sums
    grad = grad.float()
    for axis in (2, 3):
        size, count = grad.shape[axis], means.shape[axis]
        if count == 1:
            grad = grad.sum(axis, keepdim=True)
        else:
            first = (size - count) // 2 + 1
            before, middle, after = grad.split([first, count - 2, size - first - count + 2], axis)
            grad = torch.cat([before.sum(axis, keepdim=True), middle, after.sum(axis, keepdim=True)], axis)
    return grad


operator = Operator(Definition("box_mean", BoxMean, reference.box_mean, forward, backward))
