from torch import Tensor, nn

from stereosr_kernels import ops


class Conv3x3(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)` on a batch, plus `residual` if one is given."""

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
