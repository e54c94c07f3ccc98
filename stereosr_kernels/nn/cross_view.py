"""Modules in which each view reads the other along its image rows."""

import torch
from torch import Tensor, nn

from stereosr_kernels import ops
from stereosr_kernels.nn import layers
from stereosr_kernels.nn.norm import LayerNorm2d
from stereosr_kernels.runtime.checks import check_map
from stereosr_kernels.runtime.tensors import halves


def stack_views(left: Tensor, right: Tensor) -> Tensor:
    """Both views in one batch, left first."""
    check_map("the left view", left, left)
    check_map("the right view", right, left)
    if left.shape != right.shape:
        raise ValueError(f"the views differ in size: left {tuple(left.shape)}, right {tuple(right.shape)}")
    return torch.cat([left, right])


class CrossView(nn.Module):
    """Called as `(left, right)` it returns both views; given one batch of stacked views, it returns that form."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.gamma = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.norm_l = LayerNorm2d(channels)
        self.norm_r = LayerNorm2d(channels)

    def forward(self, left: Tensor, right: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        return self.exchange(left) if right is None else halves(self.exchange(stack_views(left, right)))

    def exchange(self, views: Tensor) -> Tensor:
        raise NotImplementedError


class SCAM(CrossView):
    """NAFSSR's stereo cross-attention module."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.l_proj1 = nn.Conv2d(channels, channels, 1)
        self.r_proj1 = nn.Conv2d(channels, channels, 1)
        self.l_proj2 = nn.Conv2d(channels, channels, 1)
        self.r_proj2 = nn.Conv2d(channels, channels, 1)

    def queries(self, views: Tensor) -> Tensor:
        return layers.project(views, (self.l_proj1, self.r_proj1), norm=(self.norm_l, self.norm_r))

    def exchange(self, views: Tensor) -> Tensor:
        # Attention is linear in the values, so each view's residual scale goes on the values that it will read.
        values = layers.project(views, (self.l_proj2, self.r_proj2), scale=(self.gamma, self.beta))
        return ops.stacked_epipolar_attention(self.queries(views), values) + views


class CVIM(CrossView):
    """CVHSSR's cross-view interaction module."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)

        def projection() -> nn.Sequential:
            return nn.Sequential(nn.Conv2d(channels, channels, 1), layers.depthwise_layer(channels, 3))

        self.l_proj1, self.r_proj1 = projection(), projection()
        self.l_proj2, self.r_proj2 = projection(), projection()
        self.l_proj3 = nn.Conv2d(channels, channels, 1)
        self.r_proj3 = nn.Conv2d(channels, channels, 1)

    def exchange(self, views: Tensor) -> Tensor:
        def embed(norm: layers.Layer | None, left: nn.Sequential, right: nn.Sequential) -> Tensor:
            (left_1x1, left_3x3), (right_1x1, right_3x3) = left, right
            return layers.norm_gate(views, norm, (left_1x1, right_1x1), (left_3x3, right_3x3), "none")

        attended = ops.stacked_epipolar_attention(
            embed((self.norm_l, self.norm_r), self.l_proj1, self.r_proj1), embed(None, self.l_proj2, self.r_proj2)
        )
        return layers.project(attended, (self.l_proj3, self.r_proj3), scale=(self.beta, self.gamma), residual=views)
