import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.mlp.arguments import NormMlp
from stereosr_kernels.ops.pointwise.reference import pointwise_conv2d


def norm_mlp(a: NormMlp) -> Tensor:
    return pointwise_conv2d(a.contraction(F.gelu(pointwise_conv2d(a.expansion()))))
