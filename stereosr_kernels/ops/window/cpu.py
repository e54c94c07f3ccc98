from torch import Tensor

from stereosr_kernels.native.cpu import launch_cpu, partial_counts
from stereosr_kernels.native.memory import new_floats
from stereosr_kernels.ops.window.arguments import WindowAttention


def window_attention(out: Tensor, lse: Tensor, a: WindowAttention) -> None:
    launch_cpu("window_attention", out.shape, out=out, lse=lse, heads=a.heads(), **a._asdict())


def gradients(
    x_grad: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor, a: WindowAttention, with_table: bool
) -> Tensor | None:
    counts = partial_counts(a.x, 1, a.table[0].numel())
    sums = new_floats(grad_out, counts["parts"], *a.table[0].shape) if with_table else None
    tensors = {"x_grad": x_grad, "grad_out": grad_out, "out": out, "lse": lse, "sums": sums}
    sizes = {"heads": a.heads(), "table_size": a.table[0].numel(), **counts}
    launch_cpu("window_attention_gradients", out.shape, **tensors, **sizes, **a._asdict())
    return None if sums is None else sums.sum(0)
