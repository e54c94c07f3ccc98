"""The gradients of epipolar attention in Triton.

For own pixels i and the other view's pixels j, with g the result's gradient and d = sum(g * result) over the channels:

    P = softmax_j(S), own pixels reading        R = softmax_i(S), own pixels being read
    dS = P (g_i . v_j - d_i) + R (v_i . g_j - d_j)        dq_i = sum_j dS q_j / sqrt(C)        dv_i = sum_j R g_j

So each gradient has one writer, and no product's result is transposed, which some Triton releases miscompile on Hopper.
"""

import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import attention_tiles as attention
from stereosr_kernels.ops import tiles
from stereosr_kernels.ops.epipolar import gpu_tiles as rows
from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.precision import matmuls_allow_tf32
from stereosr_kernels.runtime.tensors import new_floats, pixel_count
from stereosr_kernels.runtime.tiling import ceil_div, padded, products


@kernel
def _alignments(
    alignments: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    pixels: tl.int64,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """d, for each pixel."""
    first, live = tiles.pixel_tile(tl.full((), 0, tl.int32), tl.program_id(0), pixels, PIXELS)
    channel = tl.arange(0, LANES)
    incoming = tiles.load(tiles.pixel_rows(grad, first, PIXELS, C), live, channel, C).to(tl.float32)
    result = tiles.load(tiles.pixel_rows(out, first, PIXELS, C), live, channel, C).to(tl.float32)
    tl.store(alignments + first + tl.arange(0, PIXELS), tl.sum(incoming * result, 1), live)


@kernel
def _attention_gradients(
    query_grad: tl.tensor,
    value_grad: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    alignments: tl.tensor,
    queries: tl.tuple,
    values: tl.tuple,
    right_start: tl.int64,
    view_pixels: tl.int64,
    width: tl.int32,
    PLAN: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    C: tl.constexpr = PLAN.channels
    SCALE: tl.constexpr = C**-0.5 * attention.LOG2_E
    view, line, column, channels = rows.locate(width, C, OWN, BLOCK, TAIL)
    first = view.to(tl.int64) * view_pixels + line + column
    live = column + tl.arange(0, OWN) < width
    own_queries = attention.operand(rows.view_rows(queries, right_start, view, line + column, OWN, C), live, PLAN)
    own_values = attention.operand(rows.view_rows(values, right_start, view, line + column, OWN, C), live, PLAN)
    own_grad = attention.operand(tiles.pixel_rows(grad, first, OWN, C), live, PLAN)
    own_log_sums = tl.load(log_sums + first + tl.arange(0, OWN), live, other=0.0)[:, None]
    own_alignments = tl.load(alignments + first + tl.arange(0, OWN), live, other=0.0)[:, None]

    query_totals, value_totals = attention.zero_slab(OWN, channels), attention.zero_slab(OWN, channels)
    # Hoisting addresses out of this loop would take the registers that the totals need.
    for start in tl.range(0, width, OTHER, disable_licm=True):
        across = (1 - view).to(tl.int64) * view_pixels + line + start
        present = start + tl.arange(0, OTHER) < width
        keys = attention.operand(rows.view_rows(queries, right_start, 1 - view, line + start, OTHER, C), present, PLAN)
        others = attention.operand(rows.view_rows(values, right_start, 1 - view, line + start, OTHER, C), present, PLAN)
        other_grad = attention.operand(tiles.pixel_rows(grad, across, OTHER, C), present, PLAN)
        other_log_sums = tl.load(log_sums + across + tl.arange(0, OTHER), present, other=0.0)[None, :]
        other_alignments = tl.load(alignments + across + tl.arange(0, OTHER), present, other=0.0)[None, :]

        # A padded score of zero could lie far above the real ones, and overflow.
        scores = tl.where(present[None, :], attention.inner_products(own_queries, keys, PLAN), float("-inf"))
        reading = tl.exp2(scores * SCALE - own_log_sums)
        being_read = tl.exp2(scores * SCALE - other_log_sums)
        value_totals = attention.add_weighted(value_totals, being_read, other_grad[0], present, channels, PLAN)
        score_grad = reading * (attention.inner_products(own_grad, others, PLAN) - own_alignments)
        score_grad += being_read * (attention.inner_products(own_values, other_grad, PLAN) - other_alignments)
        query_totals = attention.add_weighted(query_totals, score_grad, keys[0], present, channels, PLAN)

    rows.store_slab(query_grad, first, live, channels, attention.scale_slab(query_totals, C**-0.5), C)
    rows.store_slab(value_grad, first, live, channels, value_totals, C)


def gradients(query_grad: Tensor, value_grad: Tensor, grad: Tensor, out: Tensor, log_sums: Tensor, a: Epipolar) -> None:
    channels, width, count = out.shape[1], out.shape[3], pixel_count(out)
    alignments = new_floats(out, count)
    lanes = padded(channels)
    pixels = max(1, 4096 // lanes)
    launch(_alignments, ceil_div(count, pixels), alignments, grad, out, count, channels, pixels, lanes)

    plan = products(channels, a.dtype, matmuls_allow_tf32(), resident_bytes=256, streamed_bytes=64)
    if plan.tensor_cores:
        slab = (plan.block, plan.tail) if plan.resident else attention.slab(channels, 64)
        tiling, warps = rows.Tiling(64, 32 if sum(slab) * a.dtype.itemsize <= 128 else 16, *slab), 4
    else:
        own, warps = (64, 8) if channels >= 64 else (32, 4)
        tiling = rows.Tiling(own, 16, min(64, padded(channels)), 0)
    launch(
        _attention_gradients,
        tiling.programs(out.shape),
        query_grad,
        *(value_grad, grad, log_sums, alignments, pair(a.queries), pair(a.values)),
        *(rows.right_start(a.queries), count // 2, width),
        *(plan, *tiling),
        warps=warps,
        stages=2 if plan.resident or plan.precision == "tf32" else 1,
    )
