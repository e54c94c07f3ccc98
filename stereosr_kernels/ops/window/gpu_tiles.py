"""What the passes of window attention share on the GPU: where a window's tokens lie, and what is added to their scores.

A *place* is (the image's first row within the batch, top, left, sizes) of one window of the rolled map, and `sizes` is
(height, width, roll_y, roll_x, mask_y, mask_x). *Tokens* are (pixel in the map as given, live, mask group).
"""

from dataclasses import astuple, dataclass

import triton
import triton.language as tl

from stereosr_kernels.ops import attention_tiles as attention
from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.window.arguments import MASKED, WindowAttention
from stereosr_kernels.runtime.precision import matmuls_allow_tf32
from stereosr_kernels.runtime.tensors import pixel_count
from stereosr_kernels.runtime.tiling import Products, ceil_div, padded, products

_MASKED = tl.constexpr(MASKED)


@dataclass(frozen=True, repr=False)
class Layout:
    """What a kernel is compiled for. Scores come in `own` x `other` tiles, and results in slabs of `block + tail`."""

    rows: int
    columns: int
    tokens: int
    table_stride: int
    heads: int
    head_size: int
    own: int
    other: int
    own_tiles: int
    block: int
    tail: int
    slabs: int
    whole: bool = False
    """A program holds all keys of a window. Only then do the shorter forms of addressing fit the registers."""

    def __repr__(self) -> str:
        # Triton builds symbol names and cache keys from this.
        return "_".join(map(str, astuple(self)))


def plan_for(a: WindowAttention) -> tuple[Products, Layout, int]:
    """The products' plan, the tiles and the number of warps."""
    tokens, head_size = a.window_height * a.window_width, a.x.shape[1] // (3 * a.heads())
    plan = products(head_size, a.dtype, matmuls_allow_tf32(), resident_bytes=128, streamed_bytes=64)
    block, tail = attention.slab(head_size, 64)
    # Tiles of 64 reach Hopper's faster products, but 90 tokens waste less as 3 x 32.
    own = 64 if plan.tensor_cores and ceil_div(tokens, 32) % 2 == 0 else min(32, padded(tokens))
    other = min(own, 32 if plan.resident and (block + tail) * a.dtype.itemsize <= 64 else 16)
    window = a.window_height, a.window_width, tokens, a.table_stride
    slab = block, tail, ceil_div(head_size, block + tail)
    layout = Layout(*window, a.heads(), head_size, own, other, ceil_div(tokens, own), *slab)
    # With 16 rows to a warp, a softmax needs no exchange between warps.
    return plan, layout, own // 16 if plan.tensor_cores else 4


def registers(plan: Products) -> int | None:
    """A thread's budget. Only resident half-precision products do without one, and run more programs at once."""
    return None if plan.resident and plan.dtype != tl.float32 else 255


def sizes_of(a: WindowAttention) -> tuple[int, ...]:
    return *a.x.shape[2:], a.roll_y, a.roll_x, a.mask_y, a.mask_x


def window_count(a: WindowAttention) -> int:
    return pixel_count(a.x) // (a.window_height * a.window_width)


@triton.jit
def place_of(window: tl.tensor, sizes: tl.tuple, L: tl.constexpr) -> tl.tuple:
    across, down = sizes[1] // L.columns, sizes[0] // L.rows
    band = window // across
    return (band // down).to(tl.int64) * sizes[0], band % down * L.rows, window % across * L.columns, sizes


@triton.jit
def locate(sizes: tl.tuple, GROUPS: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """This program's place, head, group of tokens and channels. A window's programs are neighbours, for the cache."""
    slab, task = tl.program_id(0) % L.slabs, tl.program_id(0) // L.slabs
    channels = tiles.piece_channels(slab * (L.block + L.tail), L.block, L.tail)
    return place_of(task // (GROUPS * L.heads), sizes, L), task // GROUPS % L.heads, task % GROUPS, channels


@triton.jit
def _line_and_column(token: tl.tensor, L: tl.constexpr) -> tl.tuple:
    if L.whole:
        # Exact below 1,024. The compiler would divide such small numbers in 16 bits, at several times the cost.
        line = (token * ((2**20 + L.columns - 1) // L.columns)) >> 20
        column = token - line * L.columns
    else:
        line, column = token // L.columns, token % L.columns
    return line, column


@triton.jit
def tokens_at(place: tl.tuple, token: tl.tensor, L: tl.constexpr) -> tl.tuple:
    first_row, top, left, sizes = place
    height, width, roll_y, roll_x, mask_y, mask_x = sizes
    line, column = _line_and_column(token, L)
    y, x = top + line, left + column
    group = tl.where(y >= height - mask_y, 2, 0) + tl.where(x >= width - mask_x, 1, 0)
    y = tl.where(y >= height - roll_y, y + (roll_y - height), y + roll_y)
    x = tl.where(x >= width - roll_x, x + (roll_x - width), x + roll_x)
    return first_row * width + (y.to(tl.int64) * width + x), token < L.tokens, group


@triton.jit
def head_rows(
    x: tl.tensor, tokens: tl.tuple, head: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Pointers to one head of a map whose channels are (part, head, head size)."""
    return x + (PART * L.heads + head) * L.head_size + tokens[0] * (PARTS * L.heads * L.head_size)


@triton.jit
def store_head(pointers: tl.tensor, live: tl.tensor, channels: tl.tuple, totals: tl.tuple, L: tl.constexpr) -> None:
    for piece in tl.static_range(len(channels)):
        tiles.store(pointers, live, channels[piece], L.head_size, totals[piece])


@triton.jit
def _table_offset(token: tl.tensor, L: tl.constexpr) -> tl.tensor:
    line, column = _line_and_column(tl.minimum(token, L.tokens - 1), L)
    return (line * L.table_stride + column) * L.heads


@triton.jit
def bias(table: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The bias between token numbers, of which one is a column and the other a row."""
    centre = table + head + ((L.rows - 1) * L.table_stride + L.columns - 1) * L.heads
    ahead, back = _table_offset(query, L), _table_offset(key, L)
    # From a pointer for each query, an address takes one instruction, not three.
    return tl.load(centre + ahead - back if L.whole else centre + (ahead - back)).to(tl.float32)


@triton.jit
def scores(inner: tl.tensor, scale: tl.tensor, biases: tl.tensor, own: tl.tuple, other: tl.tuple) -> tl.tensor:
    """own x other scores from the inner products, with minus infinity where `other` is padding."""
    total = inner * scale + biases
    total = tl.where(own[2][:, None] != other[2][None, :], total + _MASKED, total)
    return tl.where(other[1][None, :], total, float("-inf"))
