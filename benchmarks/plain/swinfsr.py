"""SwinFSR in plain PyTorch, one view at a time, with the released state-dict keys. Shift masks are cached."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain.layers import conv1x1, epipolar_attention
from benchmarks.plain.networks import CrossView
from benchmarks.plain.windows import WindowAttention, attend_in_windows

Pair = tuple[int, int]


def _conv3x3(inputs: int, outputs: int, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)


def _group(**children: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(children)


def _unused(module: nn.Module) -> nn.Module:
    return module.requires_grad_(False)


class SwinLayer(nn.Module):
    def __init__(self, channels: int, heads: int, window: Pair, shifted: bool) -> None:
        super().__init__()
        self.window_size_h, self.window_size_w = window
        self.shift_size_h, self.shift_size_w = (side // 2 * shifted for side in window)
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.attn = WindowAttention(channels, heads, window, table_stride=sum(window) - 1)
        self.mlp = _group(fc1=nn.Linear(channels, 2 * channels), fc2=nn.Linear(2 * channels, channels))
        self.drop_path = nn.Identity()

    def forward(self, tokens: Tensor, size: Pair) -> Tensor:
        window, shift = (self.window_size_h, self.window_size_w), (self.shift_size_h, self.shift_size_w)
        pixels = self.norm1(tokens).unflatten(1, size)
        tokens = tokens + attend_in_windows(self.attn, pixels, window, (shift[0], shift[0]), shift).flatten(1, 2)
        return tokens + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(tokens))))


class FourierBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        inner, mix = channels // 4, functools.partial(nn.Conv2d, kernel_size=1, bias=False)
        self.leftbranch = nn.Sequential(_conv3x3(channels, inner), nn.LeakyReLU(0.2, True), _conv3x3(inner, channels))
        self.rightbranch: Any = _group(
            conv1=nn.Sequential(mix(channels, inner), nn.LeakyReLU(0.2, True)),
            fu=_group(conv_layer=nn.Sequential(mix(2 * inner, 2 * inner), nn.LeakyReLU(0.2, True))),
            conv3=mix(inner, channels),
        )
        self.last_conv = conv1x1(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        narrow, wide = self.rightbranch.conv1(x), next(self.parameters()).dtype
        spectrum = torch.fft.rfft2(narrow.to(wide), norm="ortho")
        parts = self.rightbranch.fu.conv_layer(torch.cat([spectrum.real, spectrum.imag], 1)).to(wide).chunk(2, 1)
        far = self.rightbranch.conv3(narrow + torch.fft.irfft2(torch.complex(*parts), x.shape[2:], norm="ortho"))
        return self.last_conv(torch.cat([x + self.leftbranch(x), far], 1))


class RCAM(CrossView):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, cvim=False)
        body = nn.Sequential(_conv3x3(channels, channels, 4), nn.LeakyReLU(0.1, True), _conv3x3(channels, channels, 4))
        self.rb = _group(body=body)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        def query(x: Tensor, projection: nn.Module, axis: int) -> Tensor:
            x = projection(x + self.rb["body"](x))
            return x - x.mean(axis, keepdim=True)

        queries = query(self.norm_l(left), self.l_proj1, 1), query(self.norm_r(right), self.r_proj1, 3)
        for_left, for_right = epipolar_attention(*queries, self.l_proj2(left), self.r_proj2(right))
        return left + for_left * self.beta, right + for_right * self.gamma


class Stage(nn.Module):
    def __init__(self, channels: int, layers: int, heads: int, window: Pair) -> None:
        super().__init__()
        blocks = nn.ModuleList(SwinLayer(channels, heads, window, index % 2 == 1) for index in range(layers))
        self.blk: Any = _group(residual_group=_group(blocks=blocks), conv=FourierBlock(channels))
        self.norm, self.conv, self.fusion = nn.LayerNorm(channels), conv1x1(channels), RCAM(channels)
        self.patch_embed = _unused(_group(norm=nn.LayerNorm(channels)))

    def forward(self, entry_norm: nn.Module, x: Tensor) -> Tensor:
        """One view, up to the cross-view module."""
        size = x.shape[2], x.shape[3]
        entry = tokens = entry_norm(x.flatten(2).mT)
        for layer in self.blk.residual_group.blocks:
            tokens = layer(tokens, size)
        tokens = entry + self.blk.conv(tokens.mT.unflatten(2, size)).flatten(2).mT
        return self.conv(self.norm(tokens).mT.unflatten(2, size))


class SwinFSR(nn.Module):
    """Without dropout and stochastic depth."""

    mean: Tensor

    def __init__(
        self, depth: int, scale: int, width: int = 180, layers: int = 6, heads: int = 6, window: Pair = (6, 15)
    ) -> None:
        super().__init__()
        self.scale, self.window = scale, window
        self.register_buffer("mean", torch.tensor([0.4488, 0.4371, 0.4040]).view(3, 1, 1), persistent=False)
        self.conv_first, self.patch_embed = _conv3x3(3, width), _group(norm=nn.LayerNorm(width))
        self.conv_feature, self.conv = _unused(_conv3x3(2 * width, width)), _unused(conv1x1(width))
        self.norm = _unused(nn.LayerNorm(width))
        self.layers: Any = nn.ModuleList(Stage(width, layers, heads, window) for _ in range(depth))
        self.conv_after_body = FourierBlock(width)
        self.conv_before_upsample = nn.Sequential(_conv3x3(width, 64), nn.LeakyReLU(inplace=True))
        doublings = [(_conv3x3(64, 256), nn.PixelShuffle(2)) for _ in range(scale.bit_length() - 1)]
        self.upsample = nn.Sequential(*(layer for doubling in doublings for layer in doubling))
        self.conv_last = _conv3x3(64, 3)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        height, width = left.shape[2:]
        padding = 0, -width % self.window[1], 0, -height % self.window[0]
        features = [self.conv_first(F.pad(view, padding, mode="reflect") - self.mean) for view in (left, right)]
        for stage in self.layers:
            features = stage.fusion(*(stage(self.patch_embed["norm"], x) for x in features))

        def finish(x: Tensor, view: Tensor) -> Tensor:
            x = self.conv_last(self.upsample(self.conv_before_upsample(x + self.conv_after_body(x)))) + self.mean
            skip = F.interpolate(view, scale_factor=self.scale, mode="bilinear")
            return x[:, :, : height * self.scale, : width * self.scale] + skip

        return tuple(map(finish, features, (left, right)))
