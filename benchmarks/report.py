"""Results as text."""

from typing import Any

from benchmarks.case import Setting
from benchmarks.memory import Footprint
from benchmarks.runner import Entry, Result

_MIB = 1 << 20


def header(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    back_ends = (f"{device}: {description}" for device, description in machine["back_ends"].items())
    return "\n".join([f"{machine['processor']}, commit {machine['commit']}", versions, *back_ends])


def title(case: str, setting: Setting) -> str:
    mode = "forward + backward" if setting.backward else "forward"
    return f"{case}, {setting.size}, {setting.precision}, {mode}, {setting.device}"


def table(result: Result) -> str:
    work = f"{result.flops / 1e9:.3g} GFLOP, measured peak {result.peak_flops / 1e9:.0f} GFLOP/s"
    saved = "saved MiB" if result.setting.backward else ""
    rows = [_row("", "ms", "spread", "vs best", "of peak", "error", saved, "")]
    rows += [_entry(entry, entry.name == result.best_peer) for entry in result.entries]
    return "\n".join(["", f"{title(result.case, result.setting)} ({work})", *rows])


def _entry(entry: Entry, best: bool) -> str:
    if entry.seconds is None:
        return f"  {entry.name:<22}did not run: {entry.refusal}"
    return _row(
        entry.name,
        f"{entry.seconds * 1e3:.3f}",
        f"{(max(entry.samples) - min(entry.samples)) / entry.seconds:.0%}",
        "-" if entry.speedup is None else f"{entry.speedup:.2f}x",
        "-" if entry.share_of_peak is None else f"{entry.share_of_peak:.0%}",
        f"{entry.error:.1e}",
        "" if entry.saved_bytes is None else f"{entry.saved_bytes / _MIB:.1f}",
        "best peer" if best else "" if entry.right else "WRONG VALUES",
    )


def _row(name: str, *cells: str) -> str:
    *numbers, remark = cells
    return f"  {name:<22}{''.join(f'{number:>10}' for number in numbers if number)}  {remark}".rstrip()


def memory_line(footprint: Footprint) -> str:
    peak = footprint.peak_bytes
    outcome = f"did not run: {footprint.refusal}" if peak is None else f"{peak / _MIB:.0f} MiB above the loaded model"
    return f"{title(footprint.case, footprint.setting)}, {footprint.name}: {outcome}"
