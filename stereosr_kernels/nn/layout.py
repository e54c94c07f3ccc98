"""Changes of a map's layout, differentiable, on the native kernel where it applies."""

from torch import Tensor, nn

from stereosr_kernels.runtime.checks import check_map
from stereosr_kernels.runtime.layout import arrange
from stereosr_kernels.runtime.routing import is_eager
from stereosr_kernels.tensors import halves


def channels_last(x: Tensor) -> Tensor:
    """For a map that several ops read, each of which would convert it again."""
    check_map("the input", x, x)
    return arrange(x)


def channels_first(x: Tensor) -> Tensor:
    """For a plain forward pass. Users' layers expect this layout: `.view` refuses others."""
    return arrange(x, channels_last=False)


def on_tokens(layer: nn.Module, x: Tensor) -> Tensor:
    """Applies a layer that takes N x HW x C tokens to a map."""
    tokens = layer(arrange(x).permute(0, 2, 3, 1).flatten(1, 2))
    return tokens.unflatten(1, (x.shape[2], x.shape[3])).permute(0, 3, 1, 2)


def separate_views(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """`halves` with one copy in the backward pass instead of five. Nothing else may use, or have saved, `stacked`."""
    if not stacked.requires_grad or not is_eager():
        return halves(stacked)
    left, right = stacked.unsafe_split_with_sizes([stacked.shape[0] // 2] * 2)
    return left, right
