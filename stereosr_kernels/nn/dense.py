from torch import Tensor, nn

from stereosr_kernels import ops
from stereosr_kernels.guard.stand_ins import StandIn
from stereosr_kernels.nn.kernel_module import KernelModule


class Conv3x3(nn.Conv2d, KernelModule, metaclass=StandIn):
    """`residual + conv2d(x, weight, bias, padding=1, groups=groups)`, as an `nn.Conv2d`. The residual is optional.

    Args:
        inputs: C, the input's channels.
        outputs: D, the result's channels.
        groups: As in `nn.Conv2d`. Default: 1.
        bias: Whether it has one. Default: True.

    Shape:
        N x C x H x W, and a residual of N x D x H x W, to N x D x H x W.

    Example:
        >>> sk.nn.Conv3x3(48, 64)(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 64, 30, 90])
    """

    _stands_for = nn.Conv2d

    def __init__(self, inputs: int, outputs: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, groups=groups, bias=bias)
        self.assume_layers({"convolution": None})

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.uses_kernels("convolution", input):
            return ops.conv3x3(input, self.weight, self.bias, self.groups, residual=residual)
        result = super().forward(input)
        return result if residual is None else residual + result


def branch_layers(inputs: int, hidden: int, slope: float, groups: int = 1) -> nn.Sequential:
    """Two convolutions around a LeakyReLU, for `add_branch`."""
    activation = nn.LeakyReLU(slope, inplace=True)
    return nn.Sequential(Conv3x3(inputs, hidden, groups), activation, Conv3x3(hidden, inputs, groups))


def add_branch(branch: nn.Sequential, x: Tensor) -> Tensor:
    """`x + branch(x)` for unedited `branch_layers`, with the addition inside the last kernel."""
    first, activation, last = branch
    return last(activation(first(x)), x)
