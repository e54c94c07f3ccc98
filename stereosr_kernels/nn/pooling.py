from torch import Tensor, nn

from stereosr_kernels import ops


class BoxMean(nn.Module):
    """`avg_pool2d(x, box, stride=1)` in eval mode (local pooling), and the mean of the whole image while training.

    Args:
        box: (a, b), which is clipped to the image. Default: the whole image.

    Shape:
        N x C x H x W to N x C x (H - a + 1) x (W - b + 1).

    Example:
        >>> sk.nn.BoxMean((20, 60)).eval()(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 48, 11, 31])
    """

    def __init__(self, box: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.box = box

    def forward(self, x: Tensor) -> Tensor:
        return ops.box_mean(x, None if self.training else self.box)

    def extra_repr(self) -> str:
        return f"box={self.box}"
