"""What the Triton kernels share. Importing any of it loads Triton.

A *tile* is pixels x channels. BLOCK_M counts a program's pixels, BLOCK_N its outputs or keys, and BLOCK_D its channels.
Widths such as 48 and 180 are not powers of two, so channels come in *chunks*: a block and, after it, a narrower tail.
Kernels reach a tile with one 64-bit offset, and stay in 32 bits inside it.

In Triton 3.6, `+` on tuples drops the field names of named tuples inside them. Collect those with a comprehension.
"""
