"""Compiles every shipped launch for every card, under this Triton and the oldest: `python -m tests.gpu.matrix`.

The most used precisions and cards come first. Triton's disk cache keeps each binary, so a second run resumes the first.
The exit status is 0 only if all that was selected has passed.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import triton
from triton.compiler import ASTSource

from benchmarks.emulation.fake_driver import SHARED_MEMORY
from tests.gpu.faults import launch_faults
from tests.gpu.shipped import shipped_calls

ROOT = Path(__file__).resolve().parents[2]
OLDEST_TRITON = ROOT / "build" / "triton-3.6"
INSTALL_OLDEST = "needs `pip install --no-deps --target build/triton-3.6 'triton==3.6.*'`"
_FLOAT_WEIGHTS, _HALF_WEIGHTS = ("bf16-autocast", "tf32", "fp32", "fp16-autocast"), ("bf16", "fp16")
CELLS = [
    (capability, precision)
    for precisions in (_FLOAT_WEIGHTS, _HALF_WEIGHTS)
    for capabilities in ((90, 80), (86, 89, 120, 100))
    for precision in precisions
    for capability in capabilities
]


class _NotCompiledError(Exception):
    pass


def verdicts(capability, precision, deadline=math.inf, matching=""):
    """Each launch's faults, or None for one that is not in Triton's cache when `time.time()` passes the deadline."""
    found = {}
    for text, call in shipped_calls(capability, precision).items():
        if matching not in text:
            continue
        cached_only = mock.patch.object(ASTSource, "make_ir", side_effect=_NotCompiledError)
        try:
            with cached_only if time.time() > deadline else contextlib.nullcontext():
                found[text] = list(launch_faults(capability, precision, call.compiled(capability)))
        except _NotCompiledError:
            found[text] = None
        except Exception as error:
            found[text] = [f"does not compile: {error!r}"]
    return found


def _report(capability, precision, found):
    """Prints one cell, and says whether all of it passed."""
    passed, not_run = (sum(faults == kind for faults in found.values()) for kind in ([], None))
    counts = f"{passed} passed, {len(found) - passed - not_run} failed, {not_run} not run"
    failures = [f"    {fault}: {text}" for text, faults in found.items() for fault in faults or ()]
    print(f"Triton {triton.__version__} sm_{capability} {precision}: {counts}", *failures, sep="\n", flush=True)
    return passed == len(found) > 0


def _under_the_oldest_triton(cells, deadline, matching):
    if not (OLDEST_TRITON / "triton").exists():
        print(f"Triton 3.6: not run, {INSTALL_OLDEST}")
        return False
    cards, precisions = (map(str, dict.fromkeys(axis)) for axis in zip(*cells, strict=True))
    selection = "--cards", *cards, "--precisions", *precisions, f"--matching={matching}"
    command = [sys.executable, "-m", "tests.gpu.matrix", *selection, f"--minutes={(deadline - time.time()) / 60}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(OLDEST_TRITON)}).returncode == 0


def main(arguments=None):
    precisions = _FLOAT_WEIGHTS + _HALF_WEIGHTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=math.inf, help="compile for this long; 0 only reports")
    parser.add_argument("--cards", type=int, nargs="+", choices=SHARED_MEMORY, default=SHARED_MEMORY)
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument(
        "--matching", default="", help="only launches whose text contains this, such as epipolar_attention_fwd_kernel"
    )
    parser.add_argument("--this-triton", action="store_true", help="do not repeat under Triton 3.6")
    options = parser.parse_args(arguments)
    deadline = time.time() + 60 * options.minutes

    results = []
    for group in (_FLOAT_WEIGHTS, _HALF_WEIGHTS):
        cells = [cell for cell in CELLS if cell[0] in options.cards and cell[1] in {*group} & {*options.precisions}]
        results += [_report(*cell, verdicts(*cell, deadline, options.matching)) for cell in cells]
        if cells and not (options.this_triton or triton.__version__.startswith("3.6")):
            results.append(_under_the_oldest_triton(cells, deadline, options.matching))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
