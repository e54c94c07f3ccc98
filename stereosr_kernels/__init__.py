"""Fused kernels for stereo super-resolution, behind functions (`ops`) and drop-in modules (`nn`)."""

from stereosr_kernels import nn, ops
from stereosr_kernels.fusion import FuseError, Pattern, fuse, unfuse
from stereosr_kernels.graphs import capture
from stereosr_kernels.runtime.backends import backend
from stereosr_kernels.runtime.pool import release_memory

__all__ = ["FuseError", "Pattern", "backend", "capture", "fuse", "nn", "ops", "release_memory", "unfuse"]
