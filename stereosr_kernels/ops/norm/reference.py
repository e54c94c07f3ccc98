import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.norm.arguments import LayerNorm
from stereosr_kernels.tensors import accumulation_dtype, view_by_view


def layer_norm2d(a: LayerNorm) -> Tensor:
    wide = accumulation_dtype(a.x.dtype)

    def one_view(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).to(wide)
        affine = weight.flatten().to(wide), bias.flatten().to(wide)
        return F.layer_norm(pixels, (weight.numel(),), *affine, a.eps).permute(0, 3, 1, 2)

    return view_by_view(one_view, a.x, a.norm_weight, a.norm_bias).to(a.dtype)
