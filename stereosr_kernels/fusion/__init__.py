"""Swaps the kernels into a model that someone already has. Structure nominates a block; numbers decide."""

from collections.abc import Collection, Hashable, Sequence

from torch import nn

from stereosr_kernels.fusion import inspection, linking, swap
from stereosr_kernels.fusion.pattern import Pattern
from stereosr_kernels.fusion.patterns import PATTERNS
from stereosr_kernels.fusion.report import FuseError, Outcome, Report
from stereosr_kernels.fusion.swap import Swap
from stereosr_kernels.fusion.verification import Refusal, verify

__all__ = ["FuseError", "Pattern", "Report", "fuse", "unfuse"]


def fuse(model: nn.Module, *, strict: bool = False, patterns: Sequence[Pattern] = ()) -> Report:
    """Runs the blocks of `model` that are shown to compute the same on the kernels, in place.

    Parameters, children and state-dict keys stay as they are. With `strict`, a block that looks like a known one but
    must be left alone raises `FuseError`, and nothing is swapped. Your own `patterns` are tried first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    survey = _Survey([*patterns, *PATTERNS])
    survey.visit("", model)
    report = Report(survey.outcomes)
    if strict and report.left:
        raise FuseError(f"some blocks cannot be swapped:\n{Report(report.left)}")
    for module, chosen in survey.swaps:
        swap.install(module, chosen)
    if survey.swaps:
        linking.link(model)
    return report


def unfuse(model: nn.Module) -> None:
    """Returns every block of `model` to its own code."""
    for module in model.modules():
        swap.remove(module)


class _Survey:
    """Decides about each block, outermost first, without changing any."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns = patterns
        self.outcomes: list[Outcome] = []
        self.swaps: list[tuple[nn.Module, Swap]] = []
        self._seen: set[nn.Module] = set()
        self._verdicts: dict[Hashable, Swap | str] = {}

    def visit(self, path: str, module: nn.Module) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        remaining = self._settle(path, module)
        for name, inner in module.named_modules(prefix=path) if remaining else ():
            if inner in remaining:
                self.visit(name, inner)

    def _settle(self, path: str, module: nn.Module) -> Collection[nn.Module]:
        """The descendants that will still run their own code."""
        name = swap.original_class(module).__name__
        if installed := swap.installed(module):
            if isinstance(installed.pattern, linking.Link):
                return set(module.children())
            self.outcomes.append(Outcome(path, name, installed.pattern.name))
            return installed.pattern.delegates(module)
        if type(module).forward.__module__.startswith("stereosr_kernels.nn."):
            self.outcomes.append(Outcome(path, name, "already on the kernels"))
            return ()
        refusals = []
        for index, pattern in enumerate(self.patterns):
            if pattern.matches(module):
                verdict = inspection.obstacle(module, pattern) or self._verdict(index, module)
                if isinstance(verdict, Swap):
                    self.swaps.append((module, verdict))
                    self.outcomes.append(Outcome(path, name, pattern.name))
                    return pattern.delegates(module)
                refusals.append(Outcome(path, name, pattern.name, verdict))
        self.outcomes += refusals[:1]
        return set(module.children())

    def _verdict(self, index: int, module: nn.Module) -> Swap | str:
        pattern = self.patterns[index]
        kind = index, inspection.kind(module, pattern)
        if kind not in self._verdicts:
            try:
                self._verdicts[kind] = swap.describe(module, pattern, *verify(module, pattern))
            except Refusal as refusal:
                self._verdicts[kind] = str(refusal)
        return self._verdicts[kind]
