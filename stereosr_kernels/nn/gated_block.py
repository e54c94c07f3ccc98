"""NAFNet's block, CVHSSR's, and the steps between them in CVHSSR's ablation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels.nn import layers
from stereosr_kernels.nn.large_kernel import LargeKernelAttention, large_kernel_context
from stereosr_kernels.nn.norm import LayerNorm2d
from stereosr_kernels.nn.pooling import BoxMean
from stereosr_kernels.runtime.checks import check_choice
from stereosr_kernels.torch_internals import named_children

MIXINGS = ("pool", "lka", "both")
FEED_FORWARDS = ("simple", "irffn")


def channel_attention(block: nn.Module) -> Any:
    """A block's pooling layer and the 1x1 convolution after it, or None."""
    return named_children(block).get("sca", named_children(block).get("sca2"))


def _gains(block: Any, gated: Tensor, pool: Callable[[Tensor], Tensor] | None) -> dict[str, Tensor]:
    gains = {} if pool is None else {"pooled_gain": layers.pointwise_conv2d(pool(gated), channel_attention(block)[1])}
    if "sca1" in named_children(block):
        gains["gain"], projection = large_kernel_context(block.sca1, gated)
        gains["gain_weight"], gains["gain_bias"] = layers.parameters(projection)
    return gains


def gated_block(block: Any, x: Tensor, pool: Callable[[Tensor], Tensor] | None) -> Tensor:
    """The block whose layers `block` holds under their released names. `pool` gives the box means."""
    x = layers.channels_last(x)
    gated = layers.norm_gate(x, block.norm1, block.conv1, block.conv2, "simple")
    x = layers.pointwise_conv2d(gated, block.conv3, scale=block.beta, residual=x, **_gains(block, gated, pool))
    del gated

    if "conv6" in named_children(block):
        gated, projection = layers.norm_gate(x, block.norm2, block.conv4, block.conv5, "gelu"), block.conv6
    else:
        gated, projection = layers.norm_gate(x, block.norm2, block.conv4, None, "simple"), block.conv5
    return layers.pointwise_conv2d(gated, projection, scale=block.gamma, residual=x)


class GatedBlock(nn.Module):
    """A gated mixing step, then a gated feed-forward step. Their residual scales start at zero.

        g = simple_gate(conv2(conv1(norm1(x))))
        x = x + beta * conv3(mix(g))
        x = x + gamma * feed_forward(conv4(norm2(x)))

    Args:
        channels: C.
        mixing: `mix(g)` is `g * conv1x1(box_mean(g))` for "pool", `LargeKernelAttention` for "lka", or their sum for
            "both".
        feed_forward: "simple" is `conv5(simple_gate(h))`, and "irffn" is `conv6(gelu_gate(conv5(h)))` with a
            depthwise 3x3 as `conv5`.
        mixing_expansion: `conv1` gives this many times C channels. Default: 2.
        feed_forward_expansion: `conv4` gives this many times C channels. Default: 2.
        pool_box: The (height, width) of local pooling in eval mode. Default: the whole image.

    Shape:
        N x C x H x W to the same.

    Example:
        >>> sk.nn.GatedBlock(48, "lka", "simple")(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 48, 30, 90])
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
        check_choice("mixing", mixing, MIXINGS)
        check_choice("feed_forward", feed_forward, FEED_FORWARDS)

        # Names and order are those of the released checkpoints.
        hidden = channels * mixing_expansion
        self.conv1 = nn.Conv2d(channels, hidden, 1)
        self.conv2 = layers.depthwise_layer(hidden, 3)
        self.conv3 = nn.Conv2d(hidden // 2, channels, 1)
        if mixing != "pool":
            self.sca1 = LargeKernelAttention(hidden // 2)
        if mixing != "lka":
            pooling = nn.Sequential(BoxMean(pool_box), nn.Conv2d(hidden // 2, hidden // 2, 1))
            self.add_module("sca" if mixing == "pool" else "sca2", pooling)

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
        pooling = channel_attention(self)
        return gated_block(self, x, None if pooling is None else pooling[0])


class NAFBlock(GatedBlock):
    """The block of NAFNet and NAFSSR.

        g = simple_gate(conv2(conv1(norm1(x))))
        x = x + beta * conv3(g * sca(g))
        x = x + gamma * conv5(simple_gate(conv4(norm2(x))))

    Args:
        channels: C.
        mixing_expansion: `conv1` gives this many times C channels. Default: 2.
        feed_forward_expansion: `conv4` gives this many times C channels. Default: 2.
        pool_box: The (height, width) of local pooling in eval mode. Default: the whole image.

    Shape:
        N x C x H x W to the same.

    Example:
        >>> sk.nn.NAFBlock(48)(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 48, 30, 90])
    """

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
    """CVHSSR's cross-hierarchy information mining block. `sca1` is large-kernel attention.

        g = simple_gate(conv2(conv1(norm1(x))))
        x = x + beta * conv3(sca1(g) + g * sca2(g))
        x = x + gamma * conv6(gelu_gate(conv5(conv4(norm2(x)))))

    Args:
        channels: C.
        mixing_expansion: `conv1` gives this many times C channels. Default: 2.
        feed_forward_expansion: `conv4` gives this many times C channels. Default: 2.
        pool_box: The (height, width) of local pooling in eval mode. Default: the whole image.

    Shape:
        N x C x H x W to the same.

    Example:
        >>> sk.nn.CHIMB(48, pool_box=(45, 135))(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 48, 30, 90])
    """

    def __init__(
        self,
        channels: int,
        mixing_expansion: int = 2,
        feed_forward_expansion: int = 2,
        *,
        pool_box: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(channels, "both", "irffn", mixing_expansion, feed_forward_expansion, pool_box)
