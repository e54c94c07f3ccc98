"""Stereo super-resolution networks on the fused kernels."""
