"""The dense 3x3 convolution. On a CPU, Winograd's method needs a quarter of the multiplications. cuDNN serves a GPU."""

from collections.abc import Collection

import torch
from torch import Tensor

from stereosr_kernels.backends import on_gpu
from stereosr_kernels.native.memory import new_map
from stereosr_kernels.ops.conv import cpu, reference
from stereosr_kernels.ops.conv.arguments import Conv3x3
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition, backend_forward
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.tensors import per_view

# With these matrix units, torch's bfloat16 matmuls are several times as fast as any in float32.
_HAS_AMX = torch.cpu.get_capabilities().get("amx_tile", False)


def conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1, *, residual: Tensor | None = None
) -> Tensor:
    """`residual + conv2d(x, weight, bias, padding=1, groups=groups)`. Both views share the weight.

    Args:
        x: N x C x H x W.
        weight: D x C / groups x 3 x 3.
        bias: D values. Default: none.
        groups: As in `nn.Conv2d`. Default: 1.
        residual: N x D x H x W. Default: none.

    Returns:
        N x D x H x W.

    Example:
        >>> sk.ops.conv3x3(torch.randn(2, 48, 30, 90), torch.randn(64, 48, 3, 3)).shape
        torch.Size([2, 64, 30, 90])
    """
    weights, biases = per_view(weight, bias)
    a = Conv3x3(x, weights, biases, groups, residual, compute_dtype(x, *weights))
    if on_gpu(x) or (_HAS_AMX and a.dtype == torch.bfloat16):
        a.check()
        return reference.conv3x3(a)
    return operator(a)


forward = backend_forward(__name__, "conv3x3")


def backward(a: Conv3x3, grad_out: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    gradients: Gradients = {}
    if "weight" in wanted:
        gradients["weight"] = cpu.weight_gradient(grad_out, a)
    if "bias" in wanted:
        gradients["bias"] = grad_out.sum((0, 2, 3), dtype=torch.float32)
    if "x" in wanted:
        gradients["x"] = new_map(a.x, a.x.dtype)
        cpu.conv3x3(gradients["x"], a._replace(x=grad_out, bias=[], residual=None), transposed=True)
    return gradients


operator = Operator(Definition("conv3x3", Conv3x3, reference.conv3x3, forward, backward))
