"""Launch settings of LayerNorm."""

from typing import Any

from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.triton_utils.launch import Config
from stereosr_kernels.triton_utils.tiling import ChannelChunks, padded


def _whole_pixels(a: LayerNorm) -> dict[str, Any]:
    channels = a.x.shape[1]
    return {"PLAN": ChannelChunks(channels, padded(channels), 0, channels), "BLOCK_M": max(1, 2048 // padded(channels))}


def forward_config(a: LayerNorm) -> Config:
    return Config(_whole_pixels(a))


def backward_config(a: LayerNorm) -> Config:
    return Config(_whole_pixels(a) | {"LOOP_STAGES": 3 if a.x.shape[1] <= 2048 else 1}, num_warps=8)
