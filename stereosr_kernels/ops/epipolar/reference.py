import torch
from torch import Tensor

from stereosr_kernels.ops.epipolar.arguments import Epipolar
from stereosr_kernels.ops.pointwise.reference import pointwise
from stereosr_kernels.runtime.tensors import halves


def epipolar_attention(a: Epipolar) -> Tensor:
    maps = (*a.queries, *a.values) if len(a.queries) == 2 else (*halves(a.queries[0]), *halves(a.values[0]))
    q_left, q_right, v_left, v_right = (x.to(a.dtype).permute(0, 2, 3, 1) for x in maps)
    scores = (q_left * int(a.x.shape[1]) ** -0.5) @ q_right.transpose(-1, -2)
    for_left = scores.softmax(-1) @ v_right
    for_right = scores.transpose(-1, -2).softmax(-1) @ v_left
    attended = torch.cat([for_left, for_right]).permute(0, 3, 1, 2)
    return pointwise(a.projection(attended)) if a.weight else attended
