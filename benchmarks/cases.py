"""The cases. Ops have CVHSSR-T's width, and get both views of each pair."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import stereosr_kernels as sk
import stereosr_models as sm
from benchmarks.case import Case, Size
from benchmarks.plain import layers, networks
from stereosr_kernels.nn.layers import filter_channels, project
from stereosr_models.networks import PRESETS
from stereosr_models.networks.gated import PUBLISHED_POOL_BOX as BOX

WIDTH = 48
Modules = tuple[nn.Module, nn.Module]


class Formula(nn.Module):
    """`function(*parts, *inputs)` as a module that owns the parts."""

    def __init__(self, function: Callable[..., Any], **parts: nn.Module) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*self.children(), *inputs)


def stacked(count: int) -> Callable[[Size], list[Tensor]]:
    return lambda size: [torch.randn(2 * size.batch, WIDTH, size.height, size.width) for _ in range(count)]


def separate(count: int) -> Callable[[Size], list[Tensor]]:
    return lambda size: [torch.randn(size.batch, WIDTH, size.height, size.width) for _ in range(count)]


def pictures(size: Size) -> list[Tensor]:
    return [torch.rand(size.batch, 3, size.height, size.width) for _ in range(2)]


def pointwise() -> Modules:
    return Formula(lambda conv, x: project(x, conv), conv=layers.conv1x1(WIDTH)), _layer(layers.conv1x1(WIDTH))


def pointwise_residual() -> Modules:
    return (
        Formula(lambda conv, x, gain, skip: project(x, conv, gain=gain, residual=skip), conv=layers.conv1x1(WIDTH)),
        Formula(lambda conv, x, gain, skip: skip + conv(x * gain), conv=layers.conv1x1(WIDTH)),
    )


def depthwise(size: int, dilation: int = 1) -> Modules:
    layer = partial(layers.depthwise, WIDTH, size, dilation)
    return Formula(lambda conv, x: filter_channels(x, conv), conv=layer()), _layer(layer())


def _layer(conv: nn.Module) -> nn.Module:
    return Formula(lambda conv, x: conv(x), conv=conv)


def norm_gate(filtered: bool, gate: str) -> Modules:
    plain = Formula(
        lambda norm, projection, stencil, x: layers.gate(stencil(projection(norm(x))), gelu=gate == "gelu"),
        norm=layers.LayerNorm2d(WIDTH),
        projection=layers.conv1x1(WIDTH, 2 * WIDTH),
        depthwise=layers.depthwise(2 * WIDTH, 3) if filtered else nn.Identity(),
    )
    return sk.nn.NormGate(WIDTH, depthwise=filtered, gate=gate), plain


def box_mean() -> Modules:
    return Formula(lambda x: sk.ops.box_mean(x, BOX)), Formula(lambda x: layers.box_means(x, BOX))


def epipolar_attention() -> Modules:
    return Formula(sk.ops.epipolar_attention), Formula(layers.epipolar_attention)


def large_kernel_attention() -> Modules:
    return sk.nn.LargeKernelAttention(WIDTH), networks.LargeKernelAttention(WIDTH)


def network(name: str, scale: int, **options: Any) -> Modules:
    # Stochastic depth is off, so that every contestant does the same work and the results can be compared.
    ours = sm.build(name, scale, stochastic_depth=0.0, **options)
    shape = ours.architecture
    plain = networks.Network(name.startswith("cvhssr"), shape["width"], shape["depth"], scale, shape["pool_box"])
    return ours, plain


def network_case(name: str, scale: int, **options: Any) -> Case:
    return Case(
        f"{name}-x{scale}",
        partial(network, name, scale, **options),
        pictures,
        channels_last=False,
        input_gradients=False,
        by_default=name.endswith("-t") and scale == 4,
    )


CASES = [
    Case("pointwise", pointwise, stacked(1), narrow_inputs=True),
    Case("pointwise-residual", pointwise_residual, stacked(3)),
    Case("depthwise-3", partial(depthwise, 3), stacked(1), narrow_inputs=True),
    Case("depthwise-5", partial(depthwise, 5), stacked(1), narrow_inputs=True),
    Case("depthwise-7-dilated", partial(depthwise, 7, 3), stacked(1), narrow_inputs=True),
    Case("layer-norm", lambda: (sk.nn.LayerNorm2d(WIDTH), layers.LayerNorm2d(WIDTH)), stacked(1)),
    Case("norm-gate", partial(norm_gate, False, "simple"), stacked(1)),
    Case("norm-gate-depthwise", partial(norm_gate, True, "simple"), stacked(1)),
    Case("norm-gate-gelu", partial(norm_gate, True, "gelu"), stacked(1)),
    Case("box-mean", box_mean, stacked(1), narrow_inputs=True),
    Case("epipolar-attention", epipolar_attention, separate(4), narrow_inputs=True),
    Case("large-kernel-attention", large_kernel_attention, stacked(1), narrow_inputs=True),
    *(network_case(name, scale) for name in PRESETS for scale in (4, 2)),
]
