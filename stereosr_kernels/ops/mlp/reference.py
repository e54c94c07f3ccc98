import torch.nn.functional as F
from torch import Tensor

from stereosr_kernels.ops.mlp.arguments import NormMlp
from stereosr_kernels.ops.pointwise.reference import pointwise


def norm_mlp(a: NormMlp) -> Tensor:
    return pointwise(a.contraction(F.gelu(pointwise(a.expansion()))))
