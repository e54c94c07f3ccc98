"""Launches the C++ and CUDA kernels, and provides the memory that kernels read and write."""
