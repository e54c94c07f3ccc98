"""Window attention in plain PyTorch: by matrix products as in Swin, through padded SDPA, or through FlexAttention."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

Pair = tuple[int, int]
_masks: dict[tuple[object, ...], Tensor] = {}


def _partition(pixels: Tensor, window: Pair) -> Tensor:
    batch, height, width, channels = pixels.shape
    cells = pixels.view(batch, height // window[0], window[0], width // window[1], window[1], channels)
    return cells.transpose(2, 3).reshape(-1, window[0] * window[1], channels)


def _shift_mask(size: Pair, window: Pair, shift: Pair, device: torch.device) -> Tensor:
    key = size, window, shift, str(device)
    if key in _masks:
        return _masks[key]
    regions = torch.zeros(1, *size, 1, device=device)
    regions[:, -shift[0] :] += 1
    regions[:, :, -shift[1] :] += 2
    tokens = _partition(regions, window)
    mask = -100.0 * (tokens != tokens.mT)
    if not torch.compiler.is_compiling():
        _masks[key] = mask
    return mask


def attend_in_windows(
    attention: Callable[[Tensor, Tensor | None], Tensor], pixels: Tensor, window: Pair, roll: Pair, shift: Pair
) -> Tensor:
    """Rolls and partitions N x H x W x C pixels, applies `attention(windows, mask)`, and undoes both."""
    batch, height, width, _ = pixels.shape
    mask = _shift_mask((height, width), window, shift, pixels.device) if any(shift) else None
    rolled = pixels.roll((-roll[0], -roll[1]), (1, 2)) if any(roll) else pixels
    cells = attention(_partition(rolled, window), mask).view(
        batch, height // window[0], width // window[1], *window, -1
    )
    pixels = cells.transpose(2, 3).reshape(batch, height, width, -1)
    return pixels.roll(roll, (1, 2)) if any(roll) else pixels


class BiasedAttention(nn.Module):
    """Attention on windows x tokens x 3C, by `method`: "products", "sdpa" or "flex"."""

    relative_position_index: Tensor

    def __init__(self, heads: int, window: Pair, table_stride: int) -> None:
        super().__init__()
        self.heads, self.method = heads, "products"
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * window[0] - 1) * (2 * window[1] - 1), heads))
        places = torch.cartesian_prod(torch.arange(window[0]), torch.arange(window[1]))
        dy, dx = (places[:, None] - places + torch.tensor(window) - 1).unbind(2)
        self.register_buffer("relative_position_index", dy * table_stride + dx, persistent=False)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        parts = tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1).contiguous()
        size = parts.shape[-1]
        if self.method == "products":
            q, k, v = parts.contiguous()
            scores = (q * size**-0.5) @ k.mT + bias
            if mask is not None:
                scores = (scores.unflatten(0, (-1, len(mask))) + mask[:, None]).flatten(0, 1)
            return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        # Both fused forms need a head size of 32 in place of 30 for their fast path.
        q, k, v = F.pad(parts, (0, -size % 16))
        if self.method == "sdpa":
            added = bias[None] if mask is None else (bias + mask[:, None]).repeat(len(q) // len(mask), 1, 1, 1)
            out = F.scaled_dot_product_attention(q, k, v, added.to(q.dtype), scale=size**-0.5)
        else:

            def biased(score: Tensor, window: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                score = score + bias[head, query, key]
                return score if mask is None else score + mask[window % len(mask), query, key]

            out = flex_attention(q, k, v, biased, scale=size**-0.5)
        return out[..., :size].transpose(1, 2).flatten(2)


class WindowAttention(BiasedAttention):
    def __init__(self, channels: int, heads: int, window: Pair, table_stride: int) -> None:
        super().__init__(heads, window, table_stride)
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        return self.proj(super().forward(self.qkv(tokens), mask))
