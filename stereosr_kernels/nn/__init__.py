"""Drop-in modules with the state-dict keys of the released networks."""

from stereosr_kernels.nn.cross_view import CVIM, SCAM, CrossView
from stereosr_kernels.nn.gated_block import CHIMB, GatedBlock, NAFBlock
from stereosr_kernels.nn.large_kernel import LargeKernelAttention
from stereosr_kernels.nn.norm import LayerNorm2d, NormGate
from stereosr_kernels.nn.pooling import BoxMean

__all__ = [
    "CHIMB",
    "CVIM",
    "SCAM",
    "BoxMean",
    "CrossView",
    "GatedBlock",
    "LargeKernelAttention",
    "LayerNorm2d",
    "NAFBlock",
    "NormGate",
]
