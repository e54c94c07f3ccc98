import torch
from torch import Tensor, nn

from stereosr_kernels import ops
from stereosr_kernels.nn import layers
from stereosr_kernels.runtime.checks import check_choice


class LayerNorm2d(nn.Module):
    """LayerNorm over the channels of each pixel of an N x C x H x W map."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm2d(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}"


class NormGate(nn.Module):
    """LayerNorm, a 1x1 convolution to twice `out_channels`, an optional depthwise 3x3, and a gate, in one kernel.

    The gate is "simple" (`a * b`, SimpleGate) or "gelu" (`gelu(a) * b`), over the two halves of the channels.
    """

    def __init__(
        self, channels: int, out_channels: int | None = None, depthwise: bool = True, gate: str = "simple"
    ) -> None:
        super().__init__()
        check_choice("gate", gate, ("simple", "gelu"))
        hidden = 2 * (out_channels or channels)
        self.norm = LayerNorm2d(channels)
        self.projection = nn.Conv2d(channels, hidden, 1)
        self.depthwise = layers.depthwise_layer(hidden, 3) if depthwise else None
        self.gate = gate

    def forward(self, x: Tensor) -> Tensor:
        return layers.norm_gate(x, self.norm, self.projection, self.depthwise, self.gate)
