"""The one rule of every module that skips its layers' own code, ours and those that `fuse` swaps.

A block runs its kernels only while its layers, hooks, settings and buffers are what the kernels assume. Otherwise it
runs layer by layer.
"""
