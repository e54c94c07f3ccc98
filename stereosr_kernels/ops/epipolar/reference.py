import torch
from torch import Tensor

from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.ops.pointwise.reference import pointwise


def epipolar_attention(a: Epipolar) -> Tensor:
    q_left, q_right, v_left, v_right = (tensor.permute(0, 2, 3, 1) for tensor in a.operands())
    scores = (q_left * int(a.x.shape[1]) ** -0.5) @ q_right.transpose(-1, -2)
    for_left = scores.softmax(-1) @ v_right
    for_right = scores.transpose(-1, -2).softmax(-1) @ v_left
    attended = torch.cat([for_left, for_right]).permute(0, 3, 1, 2)
    return pointwise(a.projection(attended)) if a.weight else attended
