from torch import Tensor, nn

from stereosr_kernels import ops


class BoxMean(nn.Module):
    """The global mean while training, and in eval mode the means over `box` (local pooling), if one is set."""

    def __init__(self, box: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.box = box

    def forward(self, x: Tensor) -> Tensor:
        return ops.box_mean(x, None if self.training else self.box)

    def extra_repr(self) -> str:
        return f"box={self.box}"
