"""Swin's window attention on the whole map: roll, partition, bias, mask and reverse are only addressing.

Back ends provide the following. All maps have dtype `a.dtype`, and `log_sums` holds the base-2 log of each softmax
denominator, N x H x W x heads in float32, at the query's place in the map as given.
    attend(out, log_sums, a)
    gradients(x_grad, grad, out, log_sums, a, with_table)   -> the table's float32 gradient, or None if not wanted
"""

from collections.abc import Collection

from torch import Tensor

from stereosr_kernels.ops.window import reference
from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.runtime.arguments import Gradients
from stereosr_kernels.runtime.backends import kernels
from stereosr_kernels.runtime.checks import check_map, compute_dtype
from stereosr_kernels.runtime.definition import Definition
from stereosr_kernels.runtime.operator import Operator
from stereosr_kernels.runtime.tensors import dense, new_map


def window_attention(
    qkv: Tensor,
    bias_table: Tensor,
    window: tuple[int, int],
    *,
    roll: tuple[int, int] = (0, 0),
    mask_shift: tuple[int, int] | None = None,
    table_stride: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q k^T + bias + mask) v` within each window of each head: N x 3C x H x W -> N x C x H x W.

    The channels of `qkv` are ordered (q|k|v, head, head size), and H and W are multiples of `window`. The map is rolled
    up and left by `roll` first, and back afterwards. The mask is -100 between tokens of which only one lies in the last
    `mask_shift` rows or columns of the rolled map; it defaults to `roll`. `bias_table` is rows x heads: a query that
    lies (dy, dx) from its key reads row `(dy + wh - 1) * table_stride + dx + ww - 1`. The stride defaults to
    `2 ww - 1`, and `scale` to one over the root of the head size.
    """
    dtype = compute_dtype(qkv, bias_table)
    check_map("qkv", qkv, qkv)
    rows, columns = window
    if scale is None:
        scale = (3 * bias_table.shape[-1] / int(qkv.shape[1])) ** 0.5 if bias_table.dim() else 1.0
    stride = 2 * columns - 1 if table_stride is None else table_stride
    return operator(
        WindowAttention(qkv, [bias_table], rows, columns, *roll, *(mask_shift or roll), stride, float(scale), dtype)
    )


def forward(a: WindowAttention, outputs: list[Tensor]) -> None:
    kernels(__name__, a.x).attend(*outputs, a._replace(x=a.x.to(a.dtype)))


def backward(a: WindowAttention, grad: Tensor, outputs: list[Tensor], wanted: Collection[str]) -> Gradients:
    (out, log_sums), x_grad = outputs, new_map(a.x, a.dtype)
    table_grad = kernels(__name__, a.x).gradients(
        x_grad, grad.to(a.dtype), dense(out), log_sums.contiguous(), a._replace(x=a.x.to(a.dtype)), "table" in wanted
    )
    return {"x": x_grad, "table": table_grad}


operator = Operator(
    Definition(
        "window_attention",
        WindowAttention,
        reference.window_attention,
        forward,
        backward,
        kept_outputs=2,
        for_probe=WindowAttention.for_probe,
    )
)
