"""Epipolar attention in Triton, with an online softmax. One launch serves both directions."""

import torch
import triton.language as tl
from torch import Tensor

from stereosr_kernels.ops import attention_tiles as attention
from stereosr_kernels.ops import pointwise, tiles
from stereosr_kernels.ops.epipolar import gpu_tiles as rows
from stereosr_kernels.ops.epipolar.arguments import Epipolar, bare
from stereosr_kernels.ops.epipolar.gpu_backward import gradients
from stereosr_kernels.ops.pointwise.gpu_result import project_resident
from stereosr_kernels.runtime.gpu import kernel, launch, pair
from stereosr_kernels.runtime.precision import matmuls_allow_tf32
from stereosr_kernels.runtime.tensors import new_map
from stereosr_kernels.runtime.tiling import products

__all__ = ["attend", "gradients"]


@kernel
def _attend(
    log_sums: tl.tensor,
    out: tl.tensor,
    queries: tl.tuple,
    values: tl.tuple,
    projected: tl.tensor,
    weights: tl.tuple,
    bias: tl.tuple,
    scale: tl.tuple,
    residual: tl.tensor,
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
    live = column + tl.arange(0, OWN) < width
    own = attention.operand(rows.view_rows(queries, right_start, view, line + column, OWN, C), live, PLAN)

    peak = tl.full((OWN,), float("-inf"), tl.float32)
    denominator = tl.zeros((OWN,), tl.float32)
    totals = attention.zero_slab(OWN, channels)
    # Wide totals need the registers that hoisted addresses would take.
    for start in tl.range(0, width, OTHER, disable_licm=BLOCK + TAIL > 128):
        present = start + tl.arange(0, OTHER) < width
        keys = attention.operand(rows.view_rows(queries, right_start, 1 - view, line + start, OTHER, C), present, PLAN)
        scores = attention.inner_products(own, keys, PLAN)
        # Every step has a key, so the peak is finite from the first one on. Only the last step needs a mask.
        if start + OTHER > width:
            scores = tl.where(present[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        shares = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, denominator = new_peak, denominator * decay + tl.sum(shares, 1)
        others = rows.view_rows(values, right_start, 1 - view, line + start, OTHER, C)
        totals = attention.add_weighted(
            attention.scale_slab(totals, decay[:, None]), shares, others, present, channels, PLAN
        )

    first = view.to(tl.int64) * view_pixels + line + column
    first_slab = tl.min(channels[0], 0) == 0
    tl.store(log_sums + first + tl.arange(0, OWN), peak + tl.log2(denominator), live & first_slab)
    totals = attention.scale_slab(totals, 1.0 / denominator[:, None])
    if out is not None:
        rows.store_slab(out, first, live, channels, totals, C)
    if projected is not None:
        pieces: tl.tuple = ()
        for piece in tl.static_range(len(totals)):
            pieces = pieces + (totals[piece].to(PLAN.dtype),)
        weight, place = tiles.of_view(weights, view), (view, first, live)
        project_resident(projected, pieces, weight, bias, scale, residual, place, PLAN, C, False, 64 if C <= 64 else 32)


def attend(projected: Tensor | None, out: Tensor | None, log_sums: Tensor, a: Epipolar) -> None:
    shape = _, channels, _, width = a.stacked_shape()
    plan = products(channels, a.dtype, matmuls_allow_tf32())
    # A projection needs whole pixels on chip, and in float32 it follows another TF32 setting than the attention.
    # The widest pixels leave no registers for storing both results.
    fusible = plan.resident and a.dtype != torch.float32 and (out is None or channels <= 128)
    if projected is not None and not fusible:
        out = new_map(a.x, a.dtype, shape) if out is None else out
        attend(None, out, log_sums, bare(a.queries, a.values, a.dtype))
        pointwise.forward(a.projection(out), [projected])
        return
    slab = attention.slab(channels, 192 if plan.tensor_cores else 128)
    if not plan.tensor_cores:
        tiling, warps = rows.Tiling(64, 32, *slab), 8
    elif plan.resident and a.x.dtype == a.values[0].dtype != torch.float32:
        tiling, warps = rows.Tiling(128, 64 if sum(slab) <= 128 else 32, *slab), 8
    else:
        tiling, warps = rows.Tiling(64, 32 if sum(slab) * a.dtype.itemsize <= 256 else 16, *slab), 4
    launch(
        _attend,
        tiling.programs(shape),
        log_sums,
        *(out, pair(a.queries), pair(a.values)),
        *(projected, pair(a.weight), pair(a.bias), pair(a.scale), a.residual),
        *(rows.right_start(a.queries), log_sums.numel() // 2, width),
        *(plan, *tiling),
        warps=warps,
        stages=3 if sum(slab) <= 64 and plan.tensor_cores else 2,
        registers=255,
    )
