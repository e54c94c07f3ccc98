from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class FuseError(RuntimeError):
    """A strict `fuse` met a block that it cannot swap."""


class Outcome(NamedTuple):
    path: str
    module: str
    pattern: str
    reason: str | None = None
    """Why the block was left alone, or None if it was swapped."""


@dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` did with each block that it recognised. It prints as a table."""

    outcomes: list[Outcome]

    @property
    def swapped(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.reason is None]

    @property
    def left(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.reason is not None]

    def __repr__(self) -> str:
        if not self.outcomes:
            return "Nothing was swapped: the model has no block of a known kind."
        paths = defaultdict(list)
        for path, module, pattern, reason in (*self.swapped, *self.left):
            paths[module, pattern, "swapped" if reason is None else f"left: {reason}"].append(path or "(the model)")
        rows = [("count", "module", "first at", "pattern", "result")]
        rows += [(str(len(at)), module, at[0], pattern, result) for (module, pattern, result), at in paths.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
