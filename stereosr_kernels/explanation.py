"""Shows which blocks of a model run on the kernels, and why the others do not."""

from typing import Any

from torch import nn

from stereosr_kernels.fusion.report import Outcome, Report
from stereosr_kernels.guard.decisions import Decision, decisions
from stereosr_kernels.guard.stand_ins import original_class


class Explanation(Report):
    """Each step of each block that ran. It prints as a table."""

    column, passed, refused = "step", "kernels", "layer by layer"
    when_empty = "No block that has kernels ran. Has the model been through `fuse`?"


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Calls `model(*inputs, **keywords)` once. In the result, `left` lists what ran layer by layer, with reasons."""
    made: list[Decision] = []
    with decisions.set_to(made):
        model(*inputs, **keywords)
    paths = {module: path for path, module in model.named_modules()}
    outcomes = (
        Outcome(paths[block], original_class(block).__name__, step, reason)
        for block, step, reason in made
        if block in paths
    )
    return Explanation(list(dict.fromkeys(outcomes)))
