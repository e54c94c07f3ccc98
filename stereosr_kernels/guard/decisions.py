"""Asks the guard about one call, in eager mode or under `torch.compile`, and notes the answer for `explain`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stereosr_kernels.process_wide import ProcessWide
from stereosr_kernels.torch_internals import guarded_answer

Decision = tuple[nn.Module, str, str | None]
"""A block, one of its steps, and why that ran layer by layer, or None if it ran on kernels."""

decisions = ProcessWide[list[Decision] | None](None)


def edit_found(find: Callable[[Any, str], str | None], block: nn.Module, step: str) -> str | None:
    """`find(block, step)`. A compiled graph asks again before each run, and is compiled anew if the answer changes."""
    if torch.compiler.is_dynamo_compiling():
        return "it was edited" if guarded_answer(find, block, step) else None
    return find(block, step)


def decide(block: nn.Module, step: str, reason: str | None) -> bool:
    """Whether the step runs on kernels, given any reason against it."""
    if not torch.compiler.is_dynamo_compiling() and decisions.value is not None:
        decisions.value.append((block, step, reason))
    return reason is None
