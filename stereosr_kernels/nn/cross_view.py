"""Modules in which each view reads the other along its image rows.

The functions take any module that holds the layers under their released names, and both views stacked in one batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stereosr_kernels import ops
from stereosr_kernels.nn import layers
from stereosr_kernels.nn.dense import add_branch, branch_layers
from stereosr_kernels.nn.layout import separate_views
from stereosr_kernels.nn.norm import LayerNorm2d
from stereosr_kernels.runtime.checks import check_map, compute_dtype
from stereosr_kernels.runtime.routing import is_eager, needs_plain_torch
from stereosr_kernels.tensors import halves


def stack_views(left: Tensor, right: Tensor) -> Tensor:
    """Both views in one batch: `torch.cat([left, right])`, with no copy where inference finds them adjacent.

    Args:
        left: N x C x H x W.
        right: N x C x H x W.

    Example:
        >>> sk.nn.stack_views(torch.randn(1, 48, 30, 90), torch.randn(1, 48, 30, 90)).shape
        torch.Size([2, 48, 30, 90])
    """
    check_map("the left view", left, left)
    check_map("the right view", right, left)
    if left.shape != right.shape:
        raise ValueError(f"the views differ in size: left {tuple(left.shape)}, right {tuple(right.shape)}")
    if _are_adjacent(left, right):
        return left.as_strided((2 * left.shape[0], *left.shape[1:]), left.stride())
    return torch.cat([left, right])


def _are_adjacent(left: Tensor, right: Tensor) -> bool:
    """Whether inference can take the views for the halves of one batch, as an earlier module may have left them."""
    if torch.is_grad_enabled() or not is_eager() or type(left) is not Tensor:
        return False
    return bool(
        left.untyped_storage() is right.untyped_storage()
        and (left.stride(), left.dtype, left.is_neg(), right.is_neg()) == (right.stride(), right.dtype, False, False)
        and right.storage_offset() - left.storage_offset() == left.shape[0] * left.stride(0)
    )


def _add_attention(m: Any, views: Tensor, queries: Tensor) -> Tensor:
    # Attention takes means of its values, so it can read the other view first and project it afterwards.
    weight, bias = layers.parameters((m.r_proj2, m.l_proj2))
    return ops.stacked_epipolar_attention(
        queries, views.to(queries.dtype), weight, bias, scale=(m.beta, m.gamma), residual=views
    )


def scam(m: Any, views: Tensor) -> Tensor:
    return _add_attention(m, views, layers.pointwise_conv2d(views, (m.l_proj1, m.r_proj1), norm=(m.norm_l, m.norm_r)))


def rcam(m: Any, views: Tensor, textbook: bool = False) -> Tensor:
    normalised = layers.layer_norm2d(views, (m.norm_l, m.norm_r), compute_dtype(views, m.beta))
    queries = layers.pointwise_conv2d(add_branch(m.rb.body, normalised), (m.l_proj1, m.r_proj1))
    # In place, the views need no joining. But the TorchScript exporter loses a change to a slice.
    subtract = torch.sub if needs_plain_torch() else Tensor.sub_
    axes = zip(halves(queries), (3 if textbook else 1, 3), strict=True)
    centred = [subtract(view, view.mean(axis, keepdim=True)) for view, axis in axes]
    return _add_attention(m, views, torch.cat(centred) if needs_plain_torch() else queries)


def cvim(m: Any, views: Tensor) -> Tensor:
    def embed(norm: layers.Layer | None, left: nn.Sequential, right: nn.Sequential) -> Tensor:
        (left_1x1, left_3x3), (right_1x1, right_3x3) = left, right
        return layers.norm_gate(views, norm, (left_1x1, right_1x1), (left_3x3, right_3x3), "none")

    queries, values = embed((m.norm_l, m.norm_r), m.l_proj1, m.r_proj1), embed(None, m.l_proj2, m.r_proj2)
    weight, bias = layers.parameters((m.l_proj3, m.r_proj3))
    return ops.stacked_epipolar_attention(queries, values, weight, bias, scale=(m.beta, m.gamma), residual=views)


class CrossView(nn.Module):
    """The base of the cross-view modules: `(left + beta * read_by_left, right + gamma * read_by_right)`.

    Args:
        channels: C.
        projection: Makes each of `l_proj1`, `r_proj1`, `l_proj2` and `r_proj2`.
        first_children: Layers to register before the others, in a released checkpoint's order.

    Shape:
        `(left, right)`, each N x C x H x W, or both stacked as 2N x C x H x W, to the same form.

    Example:
        >>> isinstance(sk.nn.SCAM(48), sk.nn.CrossView)
        True
    """

    def __init__(self, channels: int, projection: Callable[[], nn.Module], **first_children: nn.Module) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.gamma = nn.Parameter(torch.zeros(1, channels, 1, 1))
        for name, child in first_children.items():
            self.add_module(name, child)
        self.norm_l, self.norm_r = LayerNorm2d(channels), LayerNorm2d(channels)
        self.l_proj1, self.r_proj1 = projection(), projection()
        self.l_proj2, self.r_proj2 = projection(), projection()

    def forward(self, left: Tensor, right: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        views = self.exchange(layers.channels_last(left if right is None else stack_views(left, right)))
        return views if right is None else separate_views(views)

    def exchange(self, views: Tensor) -> Tensor:
        raise NotImplementedError


class SCAM(CrossView):
    """NAFSSR's stereo cross-attention module. All four projections are 1x1 convolutions.

        q_left, q_right = l_proj1(norm_l(left)), r_proj1(norm_r(right))
        for_left, for_right = epipolar_attention(q_left, q_right, l_proj2(left), r_proj2(right))
        left + beta * for_left, right + gamma * for_right

    Args:
        channels: C.

    Shape:
        `(left, right)`, each N x C x H x W, or both stacked as 2N x C x H x W, to the same form.

    Example:
        >>> left, right = sk.nn.SCAM(48)(torch.randn(1, 48, 30, 90), torch.randn(1, 48, 30, 90))
        >>> left.shape
        torch.Size([1, 48, 30, 90])
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, lambda: nn.Conv2d(channels, channels, 1))

    def exchange(self, views: Tensor) -> Tensor:
        return scam(self, views)


class RCAM(CrossView):
    """SwinFSR's residual cross-attention module: `SCAM` with a residual block before the queries, which are centred.

        n = norm_l(left)
        q_left = centre(l_proj1(n + rb.body(n)))    # and likewise on the right

    Args:
        channels: C, a multiple of 4.
        textbook: Centre both queries over the width. Default: False, which centres the left one over its channels, as
            the released code does.

    Shape:
        `(left, right)`, each N x C x H x W, or both stacked as 2N x C x H x W, to the same form.

    Example:
        >>> left, right = sk.nn.RCAM(48)(torch.randn(1, 48, 30, 90), torch.randn(1, 48, 30, 90))
        >>> left.shape
        torch.Size([1, 48, 30, 90])
    """

    def __init__(self, channels: int, textbook: bool = False) -> None:
        if channels % 4:
            raise ValueError(f"RCAM works in 4 groups, which {channels} channels do not divide into")
        body = branch_layers(channels, channels, 0.1, groups=4)
        super().__init__(channels, lambda: nn.Conv2d(channels, channels, 1), rb=nn.ModuleDict({"body": body}))
        self.textbook = textbook

    def exchange(self, views: Tensor) -> Tensor:
        return rcam(self, views, self.textbook)


class CVIM(CrossView):
    """CVHSSR's cross-view interaction module. `proj1` and `proj2` are a 1x1 convolution and a depthwise 3x3.

        q_left, q_right = l_proj1(norm_l(left)), r_proj1(norm_r(right))
        for_left, for_right = epipolar_attention(q_left, q_right, l_proj2(left), r_proj2(right))
        left + beta * l_proj3(for_left), right + gamma * r_proj3(for_right)

    Args:
        channels: C.

    Shape:
        `(left, right)`, each N x C x H x W, or both stacked as 2N x C x H x W, to the same form.

    Example:
        >>> left, right = sk.nn.CVIM(48)(torch.randn(1, 48, 30, 90), torch.randn(1, 48, 30, 90))
        >>> left.shape
        torch.Size([1, 48, 30, 90])
    """

    def __init__(self, channels: int) -> None:
        super().__init__(
            channels, lambda: nn.Sequential(nn.Conv2d(channels, channels, 1), layers.depthwise_layer(channels, 3))
        )
        self.l_proj3, self.r_proj3 = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)

    def exchange(self, views: Tensor) -> Tensor:
        return cvim(self, views)
