from torch import Tensor

from stereosr_kernels.ops.window.arguments import WindowAttention
from stereosr_kernels.runtime.native import launch_cpu
from stereosr_kernels.runtime.tensors import new_floats, partial_counts


def attend(out: Tensor, log_sums: Tensor, a: WindowAttention) -> None:
    launch_cpu("window_attention", out.shape, out=out, log_sums=log_sums, heads=a.heads(), **a._asdict())


def gradients(
    x_grad: Tensor, grad: Tensor, out: Tensor, log_sums: Tensor, a: WindowAttention, with_table: bool
) -> Tensor | None:
    counts = partial_counts(a.x, 1, a.table[0].numel())
    sums = new_floats(grad, counts["parts"], *a.table[0].shape) if with_table else None
    tensors = {"x_grad": x_grad, "grad": grad, "out": out, "log_sums": log_sums, "sums": sums}
    sizes = {"heads": a.heads(), "table_size": a.table[0].numel(), **counts}
    launch_cpu("window_attention_gradients", out.shape, **tensors, **sizes, **a._asdict())
    return None if sums is None else sums.sum(0)
