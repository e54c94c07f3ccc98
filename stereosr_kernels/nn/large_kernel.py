from torch import Tensor, nn

from stereosr_kernels.nn import layers


class LargeKernelAttention(nn.Module):
    """`x * conv1x1(depthwise 7x7 at dilation 3(depthwise 5x5(x)))`, as in VAN and CVHSSR."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0 = layers.depthwise_layer(channels, 5)
        self.conv_spatial = layers.depthwise_layer(channels, 7, dilation=3)
        self.conv1 = nn.Conv2d(channels, channels, 1)

    def gain(self, x: Tensor) -> Tensor:
        """The factor that `forward` multiplies its input by."""
        x = layers.filter_channels(x, self.conv0)
        x = layers.filter_channels(x, self.conv_spatial)
        return layers.project(x, self.conv1)

    def forward(self, x: Tensor) -> Tensor:
        return self.gain(x) * x
