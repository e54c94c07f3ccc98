import torch
import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.utils import on_gpu


def shuffle_onto_bilinear(subpixels: Tensor, views: Tensor, scale: int) -> Tensor:
    """`pixel_shuffle(subpixels, scale) + bilinear(views)`, for N x 3 scale^2 x H x W and N x 3 x H x W inputs."""
    if on_gpu(views) or not views.is_cpu:
        # cuDNN would round the picture to TF32 in the convolution below, and a GPU interpolates quickly.
        return shuffle(subpixels, scale) + bilinear(views.contiguous(), scale)
    # The enlargement is a 3x3 filter before the shuffle, which a CPU runs several times as fast as `interpolate`.
    impulses = torch.eye(27, dtype=views.dtype, device=views.device).view(27, 3, 3, 3)
    taps = F.pixel_unshuffle(bilinear(impulses, scale), scale)[:, :, 1, 1].T.reshape(-1, 3, 3, 3)
    skip = F.conv2d(F.pad(views, (1, 1, 1, 1), mode="replicate"), taps)
    return shuffle(skip.add_(subpixels), scale)


def bilinear(x: Tensor, scale: int) -> Tensor:
    return F.interpolate(x, scale_factor=scale, mode="bilinear", align_corners=False)


def shuffle(x: Tensor, scale: int) -> Tensor:
    """One copy from any layout to a contiguous result; `pixel_shuffle` would keep channels last."""
    count, _, height, width = x.shape
    cells = x.unflatten(1, (3, scale, scale)).permute(0, 1, 4, 2, 5, 3)
    return cells.contiguous().view(count, 3, height * scale, width * scale)
