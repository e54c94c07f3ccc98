"""torch's TF32 settings, which the GPU kernels follow as the torch ops that they replace would."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def convolutions_allow_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def matmuls_allow_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def layer_allows_tf32(weight: Tensor) -> bool:
    """A 1x1 convolution's weight has four axes, and a linear layer's two."""
    return convolutions_allow_tf32() if weight.dim() == 4 else matmuls_allow_tf32()


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 in both convolutions and matrix products, for torch and for the kernels."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    previous = convolutions_allow_tf32(), matmuls_allow_tf32()
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = previous
