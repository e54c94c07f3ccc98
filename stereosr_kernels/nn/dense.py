from torch import Tensor, nn

from stereosr_kernels import ops


class Conv3x3(nn.Conv2d):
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

    def __init__(self, inputs: int, outputs: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, groups=groups, bias=bias)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.conv3x3(input, self.weight, self.bias, self.groups, residual=residual)


def branch_layers(inputs: int, hidden: int, slope: float, groups: int = 1) -> nn.Sequential:
    """Two convolutions around a LeakyReLU, for `add_branch`."""
    activation = nn.LeakyReLU(slope, inplace=True)
    return nn.Sequential(Conv3x3(inputs, hidden, groups), activation, Conv3x3(hidden, inputs, groups))


def add_branch(branch: nn.Module, x: Tensor) -> Tensor:
    """`branch(x) + x`. A fused model's branch may be any module."""
    if type(branch) is nn.Sequential and len(branch) == 3 and isinstance(branch[2], Conv3x3):
        return branch[2](branch[1](branch[0](x)), x)
    return branch(x) + x
