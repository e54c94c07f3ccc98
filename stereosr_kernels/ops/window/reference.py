import torch
from torch import Tensor

from stereosr_kernels.ops.chunking import in_chunks
from stereosr_kernels.ops.window.arguments import MASKED, WindowAttention


def partition(x: Tensor, rows: int, columns: int) -> Tensor:
    """N x C x H x W -> N x windows x tokens x C."""
    cells = x.unflatten(3, (x.shape[3] // columns, columns)).unflatten(2, (x.shape[2] // rows, rows))
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(1, 2)


def merge(tokens: Tensor, rows: int, columns: int, height: int, width: int) -> Tensor:
    """The reverse of `partition`. The result is channels-last."""
    cells = tokens.unflatten(2, (rows, columns)).unflatten(1, (height // rows, width // columns))
    return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def table_index(rows: int, columns: int, stride: int, device: torch.device | str | None = None) -> Tensor:
    """The bias table's row for each (query, key) of a window."""
    offset = (torch.arange(rows, device=device)[:, None] * stride + torch.arange(columns, device=device)).flatten()
    return offset[:, None] - offset + (rows - 1) * stride + columns - 1


def _regions(size: tuple[int, int], window: tuple[int, int], shift: tuple[int, int], device: torch.device) -> Tensor:
    """windows x tokens x 1: on which side of the last `shift` rows and columns each token lies."""
    low, late = (torch.arange(side, device=device) >= side - last for side, last in zip(size, shift, strict=True))
    return partition((2 * low.long()[:, None] + late.long())[None, None], *window)[0]


def apart(size: tuple[int, int], window: tuple[int, int], shift: tuple[int, int], device: torch.device) -> Tensor:
    """windows x tokens x tokens: whether Swin's shift mask separates two tokens."""
    regions = _regions(size, window, shift, device)
    return regions != regions.transpose(-1, -2)


def window_attention(a: WindowAttention) -> Tensor:
    batch, _, height, width = a.x.shape
    rows, columns = a.window_height, a.window_width
    rolled = a.x.to(a.dtype).roll((-a.roll_y, -a.roll_x), (2, 3)) if a.roll_y or a.roll_x else a.x.to(a.dtype)
    bias = a.table[0][table_index(rows, columns, a.table_stride, a.x.device)].permute(2, 0, 1)
    regions = _regions((height, width), (rows, columns), (a.mask_y, a.mask_x), a.x.device)[None, :, None]

    def attend(qkv: Tensor, regions: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(3, (3, a.heads(), -1)).permute(3, 0, 1, 4, 2, 5)
        scores = (q * a.scale) @ k.transpose(-1, -2) + bias
        if a.mask_y or a.mask_x:
            scores = scores + MASKED * (regions != regions.transpose(-1, -2)).to(scores.dtype)
        return (scores.softmax(-1).to(a.dtype) @ v).transpose(2, 3)

    tokens = in_chunks(attend, batch * bias.numel(), 1, partition(rolled, rows, columns), regions)
    out = merge(tokens.flatten(3), rows, columns, height, width)
    return out.roll((a.roll_y, a.roll_x), (2, 3)) if a.roll_y or a.roll_x else out
