"""CVHSSR and NAFSSR in plain PyTorch, one view at a time, with the released state-dict keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain.layers import LayerNorm2d, LocalPool, conv1x1, depthwise, epipolar_attention, gate

Box = tuple[int, int] | None


class LargeKernelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0, self.conv_spatial = depthwise(channels, 5), depthwise(channels, 7, dilation=3)
        self.conv1 = conv1x1(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv1(self.conv_spatial(self.conv0(x)))


class _Scaled(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.beta, self.gamma = (nn.Parameter(torch.zeros(1, channels, 1, 1)) for _ in range(2))


class _Block(_Scaled):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.norm1, self.norm2 = LayerNorm2d(channels), LayerNorm2d(channels)
        self.conv1, self.conv2 = conv1x1(channels, 2 * channels), depthwise(2 * channels, 3)
        self.conv3, self.conv4 = conv1x1(channels), conv1x1(channels, 2 * channels)


class NAFBlock(_Block):
    def __init__(self, channels: int, box: Box) -> None:
        super().__init__(channels)
        self.sca = nn.Sequential(LocalPool(box), conv1x1(channels))
        self.conv5 = conv1x1(channels)

    def forward(self, x: Tensor) -> Tensor:
        gated = gate(self.conv2(self.conv1(self.norm1(x))))
        x = x + self.conv3(gated * self.sca(gated)) * self.beta
        return x + self.conv5(gate(self.conv4(self.norm2(x)))) * self.gamma


class CHIMB(_Block):
    def __init__(self, channels: int, box: Box) -> None:
        super().__init__(channels)
        self.sca1 = LargeKernelAttention(channels)
        self.sca2 = nn.Sequential(LocalPool(box), conv1x1(channels))
        self.conv5, self.conv6 = depthwise(2 * channels, 3), conv1x1(channels)

    def forward(self, x: Tensor) -> Tensor:
        gated = gate(self.conv2(self.conv1(self.norm1(x))))
        x = x + self.conv3(self.sca1(gated) + gated * self.sca2(gated)) * self.beta
        return x + self.conv6(gate(self.conv5(self.conv4(self.norm2(x))), gelu=True)) * self.gamma


class CrossView(_Scaled):
    """CVIM or SCAM."""

    def __init__(self, channels: int, cvim: bool) -> None:
        super().__init__(channels)
        self.norm_l, self.norm_r = LayerNorm2d(channels), LayerNorm2d(channels)
        self.l_proj1, self.r_proj1, self.l_proj2, self.r_proj2 = (
            nn.Sequential(conv1x1(channels), depthwise(channels, 3)) if cvim else conv1x1(channels) for _ in range(4)
        )
        self.l_proj3, self.r_proj3 = (conv1x1(channels) if cvim else nn.Identity() for _ in range(2))

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        for_left, for_right = epipolar_attention(
            self.l_proj1(self.norm_l(left)), self.r_proj1(self.norm_r(right)), self.l_proj2(left), self.r_proj2(right)
        )
        return left + self.l_proj3(for_left) * self.beta, right + self.r_proj3(for_right) * self.gamma


class _Both(nn.Module):
    def __init__(self, block: nn.Module, cross_view: nn.Module) -> None:
        super().__init__()
        self.blk, self.fusion = block, cross_view

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.fusion(self.blk(left), self.blk(right))


class Stage(nn.Module):
    def __init__(self, block: nn.Module, cross_view: nn.Module) -> None:
        super().__init__()
        self.module = _Both(block, cross_view)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.module(left, right)


class PairSequential(nn.Sequential):
    def forward(self, *views: Tensor) -> tuple[Tensor, ...]:
        for stage in self:
            views = stage(*views)
        return views


class Network(nn.Module):
    """CVHSSR or NAFSSR, without stochastic depth."""

    def __init__(self, cvhssr: bool, width: int, depth: int, scale: int, box: Box) -> None:
        super().__init__()
        block = CHIMB if cvhssr else NAFBlock
        self.intro = nn.Conv2d(3, width, 3, padding=1)
        self.body = PairSequential(*(Stage(block(width, box), CrossView(width, cvhssr)) for _ in range(depth)))
        self.up = nn.Sequential(nn.Conv2d(width, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))
        self.scale = scale

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        features = self.body(self.intro(left), self.intro(right))
        return tuple(
            self.up(f) + F.interpolate(view, scale_factor=self.scale, mode="bilinear")
            for f, view in zip(features, (left, right), strict=True)
        )
