"""The dense 3x3 convolution. On a CPU, Winograd's method needs a quarter of torch's products. cuDNN serves a GPU."""

from collections.abc import Collection

import torch
from torch import Tensor

from stereosr_kernels.ops.dense import cpu, reference
from stereosr_kernels.ops.dense.arguments import Dense
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import on_gpu
from stereosr_kernels.runtime.checks import compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import new_map, per_view

# With these matrix units, torch's bfloat16 products are several times as fast as any in float32.
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1, *, residual: Tensor | None = None
) -> Tensor:
    """`residual + conv2d(x, weight, bias, padding=1, groups=groups)`. `weight` is O x C / groups x 3 x 3."""
    weights, biases = per_view(weight, bias)
    a = Dense(x, weights, biases, groups, residual, compute_dtype(x, *weights))
    if on_gpu(x) or (_HAS_AMX and a.dtype == torch.bfloat16):
        a.check()
        return reference.conv3x3(a)
    return operator(a)


def forward(a: Dense, outputs: list[Tensor]) -> None:
    cpu.convolve(outputs[0], a, transposed=False)


def backward(a: Dense, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    gradients: Gradients = {}
    if "weight" in wanted:
        gradients["weight"] = cpu.weight_gradient(grad, a)
    if "bias" in wanted:
        gradients["bias"] = grad.sum((0, 2, 3), dtype=torch.float32)
    if "x" in wanted:
        gradients["x"] = new_map(a.x, a.x.dtype)
        cpu.convolve(gradients["x"], a._replace(x=grad, bias=[], residual=None), transposed=True)
    return gradients


operator = Operator(Definition("conv3x3", Dense, reference.conv3x3, forward, backward))
