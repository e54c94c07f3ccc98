"""The card, or its stand-in for a rehearsal."""

import contextlib
from collections.abc import Iterator

import torch

from benchmarks.emulation import emulated_gpu
from benchmarks.emulation.graphs import emulated_graphs


@contextlib.contextmanager
def device_for(rehearsal: bool) -> Iterator[str]:
    if rehearsal:
        # Inductor's CPU code would take minutes to compile, and show nothing about a card.
        with emulated_gpu(), emulated_graphs(), torch.compiler.set_stance(force_backend="aot_eager"):
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        raise RuntimeError("torch finds no NVIDIA card; --rehearse needs none")
