from typing import Any

from torch import Tensor

from stereosr_kernels import ops
from stereosr_kernels.fusion import sizes
from stereosr_kernels.fusion.pattern import Inputs, Pattern, map_probe
from stereosr_kernels.fusion.patterns.structure import at, is_affine
from stereosr_kernels.torch_internals import named_children


class ChannelNorm(Pattern):
    """A LayerNorm over axis 1, with the module's `eps` or, for code that has it written in, the one given here."""

    name = "channel norm"
    speculative = True  # A norm over the last axis has the same layers.

    def __init__(self, eps: float | None = None) -> None:
        self.eps = eps

    @staticmethod
    def _affine(module: Any) -> Any:
        """Restormer's norm keeps its parameters in a child named `body`."""
        return named_children(module).get("body", module)

    def matches(self, module: Any) -> bool:
        affine = self._affine(module)
        return (
            is_affine(affine)
            and not type(module).forward.__module__.startswith("torch.nn.")
            and at(module, "data_format") != "channels_last"
            and at(module, "num_groups") is None
            and isinstance(at(affine, "eps"), float) == (self.eps is None)
        )

    def probes(self, module: Any) -> list[Inputs]:
        channels = self._affine(module).weight.numel()
        # Some norms choose their axis by comparing the last size with their own.
        return [(map_probe(channels, 2, 3, width),) for width in (channels + 1 if channels < 9 else 5, channels)]

    def pays(self, module: Any, *inputs: Any) -> bool:
        return sizes.repays_layer(inputs[0])

    def forward(self, module: Any, *inputs: Tensor) -> Tensor:
        affine = self._affine(module)
        return ops.layer_norm2d(inputs[0], affine.weight, affine.bias, affine.eps if self.eps is None else self.eps)
