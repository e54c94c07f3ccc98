"""Draws results as bars of speed-up over the best peer."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.case import Size


def bars(records: Sequence[dict[str, Any]]) -> dict[str, tuple[float, str]]:
    """By label: the speed-up and the best peer. Results with no right peer, or wrong values of ours, have no bar."""
    found = {}
    for result in (result for record in records for result in record["results"] if result.get("best_peer")):
        setting, ours = result["setting"], result["entries"][0]
        label = f"{result['case']}, {Size(*setting['size'])}, {setting['precision']}"
        if ours["right"]:
            found[label + ", with backward" * setting["backward"]] = ours["speedup"], result["best_peer"]
    return found


def draw(records: Sequence[dict[str, Any]], path: Path) -> None:
    if not (rows := bars(records)):
        raise ValueError("there is nothing to draw: no result has a peer with right values")
    figure = Figure((9, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(rows), [speedup for speedup, _ in rows.values()], color="#2a6fb0")
    axes.bar_label(drawn, [f"{speedup:.1f}x {peer}" for speedup, peer in rows.values()], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed over the fastest peer", xmargin=0.4, ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    machines = {f"{record['processor']}, {record['threads']} threads" for record in records}
    axes.set_title("; ".join(sorted(machines)), loc="left", parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files of `python -m benchmarks`")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .png or .svg file")
    arguments = parser.parse_args()
    draw([json.loads(path.read_bytes()) for path in arguments.results], arguments.output)


if __name__ == "__main__":
    main()
