from collections.abc import Iterable

import torch
from torch import Tensor, nn

from stereosr_kernels.nn import layers
from stereosr_kernels.nn.fourier import FourierBlock
from stereosr_kernels.utils import unused


class SwinFSRStage(nn.Module):
    """`cross_view(conv1x1(norm(x + fourier_block(swin_layers(x)))))`.

    Args:
        channels: C.
        swin_layers: Modules from 2N x C x H x W to the same.
        cross_view: A module on stacked views, or None.

    Shape:
        2N x C x H x W, the left views first, to the same. Under autocast the result is in half precision.

    Example:
        >>> sk.nn.SwinFSRStage(48, [sk.nn.SwinLayer(48, 6, (6, 15))], sk.nn.RCAM(48))(torch.randn(2, 48, 30, 90)).shape
        torch.Size([2, 48, 30, 90])
    """

    def __init__(self, channels: int, swin_layers: Iterable[nn.Module], cross_view: nn.Module | None) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)
        self.patch_embed = unused(nn.ModuleDict({"norm": nn.LayerNorm(channels)}))
        self.norm = nn.LayerNorm(channels)
        group = nn.ModuleDict({"blocks": nn.Sequential(*swin_layers)})
        self.blk = nn.ModuleDict({"residual_group": group, "conv": FourierBlock(channels)})
        self.fusion = cross_view or nn.Identity()

    def forward(self, views: Tensor) -> Tensor:
        # Under autocast a stage ends in half precision, but its residual stream has the precision of its weights.
        views = views.to(torch.promote_types(views.dtype, self.norm.weight.dtype))
        views = self.blk["conv"](self.get_submodule("blk.residual_group.blocks")(views), views)
        return self.fusion(layers.pointwise_conv2d(views, self.conv, self.norm))
