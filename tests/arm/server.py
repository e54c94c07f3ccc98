"""Runs in an aarch64 Python without torch: applies the CPU kernels to copies of the caller's memory."""

import ctypes
import pickle
import sys

import _cpu


def relocated(value, copies):
    if isinstance(value, list | tuple):
        return type(value)(relocated(item, copies) for item in value)
    return ctypes.addressof(copies[value]) if value in copies else value


pickle.dump(_cpu.has_bfloat16_matmuls("simd128"), sys.stdout.buffer)
while sys.stdout.flush() or sys.stdin.buffer.peek(1):
    kernel, keywords, memory = pickle.load(sys.stdin.buffer)
    copies = {address: ctypes.create_string_buffer(data, len(data)) for address, data in memory.items()}
    getattr(_cpu, kernel)(**{name: relocated(value, copies) for name, value in keywords.items()})
    pickle.dump({address: copy.raw for address, copy in copies.items()}, sys.stdout.buffer)
