"""Measurements beside their targets."""

from dataclasses import dataclass


@dataclass
class Target:
    case: str
    title: str
    contestants: list[str]
    """Ours first."""
    least_speedup: float
    most_ms: float | None
    least_roofline: float | None


@dataclass
class Measurement:
    error: float
    oracle: str
    right: bool
    seconds: float
    graph_seconds: float | None = None
    graph_refusal: str | None = None
    floor_seconds: float | None = None
    """Calculated for an H100, from an op's inputs, outputs and FLOPs."""

    def time(self, graphs: bool) -> float | None:
        return self.graph_seconds if graphs else self.seconds

    def describe(self) -> str:
        graph = self.graph_refusal if self.graph_seconds is None else f"{self.graph_seconds * 1e3:.3f} ms"
        remark = "" if self.right else ", WRONG VALUES"
        return f"{self.seconds * 1e3:.3f} ms, as a graph {graph}, error {self.error:.1e} to {self.oracle}{remark}"


def judge(target: Target, measurements: dict[str, Measurement], graphs: bool) -> tuple[str, str]:
    """(outcome, the figures beside their targets), with graphs on both sides or on neither.

    A speed-up can only be "met" once every baseline has been timed, since a missing one might be the fastest.
    """
    ours, *peers = target.contestants
    times = {name: seconds for name, m in measurements.items() if m.right and (seconds := m.time(graphs))}
    if ours not in times:
        return "unknown", "we have no time with right values"
    seconds = times.pop(ours)
    figures = [f"{seconds * 1e3:.3f} ms" + ("" if target.most_ms is None else f" (target {target.most_ms:g} ms)")]
    outcome = "unknown"
    if times:
        best = min(times, key=times.__getitem__)
        figures.append(f"{times[best] / seconds:.2f}x {best} (target {target.least_speedup:g}x)")
        if times[best] / seconds < target.least_speedup:
            outcome = "missed"
        elif len(times) == len(peers):
            outcome = "met"
    if target.most_ms is not None and seconds * 1e3 > target.most_ms:
        outcome = "missed"
    if target.least_roofline is not None and (floor := measurements[ours].floor_seconds):
        figures.append(f"{floor / seconds:.0%} of the calculated H100 roofline (or {target.least_roofline:.0%})")
        if floor / seconds >= target.least_roofline:
            outcome = "met"
    if missing := [peer for peer in peers if peer not in times]:
        figures.append(f"without {', '.join(missing)}")
    return outcome, ", ".join(figures)
