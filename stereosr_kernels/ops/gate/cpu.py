from torch import Tensor

from stereosr_kernels.ops.gate.arguments import GATES, NormGate
from stereosr_kernels.ops.pointwise.cpu import keywords
from stereosr_kernels.runtime.native import launch_cpu


def _launch(out: Tensor, projected: Tensor | None, grad: Tensor | None, a: NormGate) -> None:
    launch_cpu(
        "norm_gate",
        a.x.shape,
        out=out,
        projected=projected,
        grad=grad,
        hidden=a.weight[0].shape[0],
        depthwise_weight=a.depthwise_weight,
        depthwise_bias=a.depthwise_bias,
        gate=GATES.index(a.gate),
        **keywords(a.projection()),
    )


def norm_gate(out: Tensor, a: NormGate) -> None:
    _launch(out, None, None, a)


def gate_gradient(hidden_grad: Tensor, projected: Tensor | None, grad: Tensor, a: NormGate) -> None:
    _launch(hidden_grad, projected, grad, a)
