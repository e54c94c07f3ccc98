import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.depthwise.reference import depthwise_conv2d
from stereosr_kernels.ops.gate.arguments import NormGate
from stereosr_kernels.ops.pointwise.reference import pointwise_conv2d


def norm_gate(a: NormGate) -> Tensor:
    hidden = pointwise_conv2d(a.projection())
    if a.depthwise_weight:
        hidden = depthwise_conv2d(a.stencil(hidden))
    if a.gate == "none":
        return hidden
    first, second = hidden.chunk(2, dim=1)
    return (F.gelu(first) if a.gate == "gelu" else first) * second
