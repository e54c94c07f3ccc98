import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.conv.arguments import Conv3x3


def conv3x3(a: Conv3x3) -> Tensor:
    bias = a.bias[0].flatten().to(a.dtype) if a.bias else None
    y = F.conv2d(a.x.to(a.dtype), a.weight[0].to(a.dtype), bias, padding=1, groups=a.groups)
    return y if a.residual is None else a.residual + y
