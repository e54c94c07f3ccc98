"""NAFNet's block, CVHSSR's, and the steps between them in CVHSSR's ablation."""

import torch
from torch import Tensor, nn

from stereosr_kernels.nn import layers
from stereosr_kernels.nn.large_kernel import LargeKernelAttention
from stereosr_kernels.nn.norm import LayerNorm2d
from stereosr_kernels.nn.pooling import BoxMean

MIXINGS = ("pool", "lka", "both")
FEED_FORWARDS = ("simple", "irffn")


class GatedBlock(nn.Module):
    """A gated mixing step, then a gated feed-forward step, each with a learned residual scale that starts at zero.

    `mixing` weights the gated features by channel attention ("pool"), large-kernel attention ("lka") or their sum
    ("both"). `feed_forward` is NAFNet's ("simple") or CVHSSR's, with a depthwise 3x3 and GELU ("irffn").
    `pool_box` is the box of local pooling in eval mode; None keeps the global mean.
    """

    def __init__(
        self,
        channels: int,
        mixing: str,
        feed_forward: str,
        mixing_expansion: int = 2,
        feed_forward_expansion: int = 2,
        pool_box: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        if mixing not in MIXINGS:
            raise ValueError(f"mixing must be one of {', '.join(MIXINGS)}, not {mixing!r}")
        if feed_forward not in FEED_FORWARDS:
            raise ValueError(f"feed_forward must be one of {', '.join(FEED_FORWARDS)}, not {feed_forward!r}")
        self.mixing, self.feed_forward = mixing, feed_forward

        # Names and order are those of the released checkpoints.
        hidden = channels * mixing_expansion
        self.conv1 = nn.Conv2d(channels, hidden, 1)
        self.conv2 = layers.depthwise_layer(hidden, 3)
        self.conv3 = nn.Conv2d(hidden // 2, channels, 1)
        if mixing != "pool":
            self.sca1 = LargeKernelAttention(hidden // 2)
        if mixing != "lka":
            channel_attention = nn.Sequential(BoxMean(pool_box), nn.Conv2d(hidden // 2, hidden // 2, 1))
            self.add_module("sca" if mixing == "pool" else "sca2", channel_attention)

        hidden = channels * feed_forward_expansion
        self.conv4 = nn.Conv2d(channels, hidden, 1)
        if feed_forward == "irffn":
            self.conv5 = layers.depthwise_layer(hidden, 3)
            self.conv6 = nn.Conv2d(hidden // 2, channels, 1)
        else:
            self.conv5 = nn.Conv2d(hidden // 2, channels, 1)

        self.norm1 = LayerNorm2d(channels)
        self.norm2 = LayerNorm2d(channels)
        self.beta = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.gamma = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self._feed_forward(self._mix(x))

    def _mix(self, x: Tensor) -> Tensor:
        gated = layers.norm_gate(x, self.norm1, self.conv1, self.conv2, "simple")
        gain = pooled_gain = None
        if self.mixing != "lka":
            pool, projection = self.get_submodule("sca" if self.mixing == "pool" else "sca2").children()
            pooled_gain = layers.project(pool(gated), projection)
        if self.mixing != "pool":
            gain = self.sca1.gain(gated)
        return layers.project(gated, self.conv3, gain=gain, pooled_gain=pooled_gain, scale=self.beta, residual=x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.feed_forward == "irffn":
            gated, projection = layers.norm_gate(x, self.norm2, self.conv4, self.conv5, "gelu"), self.conv6
        else:
            gated, projection = layers.norm_gate(x, self.norm2, self.conv4, None, "simple"), self.conv5
        return layers.project(gated, projection, scale=self.gamma, residual=x)


class NAFBlock(GatedBlock):
    """The block of NAFNet and NAFSSR."""

    def __init__(
        self,
        channels: int,
        mixing_expansion: int = 2,
        feed_forward_expansion: int = 2,
        *,
        pool_box: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(channels, "pool", "simple", mixing_expansion, feed_forward_expansion, pool_box)


class CHIMB(GatedBlock):
    """CVHSSR's cross-hierarchy information mining block."""

    def __init__(
        self,
        channels: int,
        mixing_expansion: int = 2,
        feed_forward_expansion: int = 2,
        *,
        pool_box: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(channels, "both", "irffn", mixing_expansion, feed_forward_expansion, pool_box)
