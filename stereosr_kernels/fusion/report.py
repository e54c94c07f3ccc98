from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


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
    column: ClassVar[str] = "pattern"
    passed: ClassVar[str] = "swapped"
    refused: ClassVar[str] = "left"
    when_empty: ClassVar[str] = "Nothing was swapped: the model has no block of a known kind."

    @property
    def swapped(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.reason is None]

    @property
    def left(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.reason is not None]

    def __repr__(self) -> str:
        if not self.outcomes:
            return self.when_empty
        paths = defaultdict(list)
        for path, module, pattern, reason in (*self.swapped, *self.left):
            paths[module, pattern, self.passed if reason is None else f"{self.refused}: {reason}"].append(
                path or "(the model)"
            )
        rows = [("count", "module", "first at", self.column, "result")]
        rows += [(str(len(at)), module, at[0], pattern, result) for (module, pattern, result), at in paths.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
