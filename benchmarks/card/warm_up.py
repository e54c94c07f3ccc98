"""Runs our side of a part once, which leaves its kernels compiled and self-checked on disk for the timing."""

import sys

from benchmarks.card import plan
from benchmarks.card.devices import device_for
from benchmarks.case import prepare
from benchmarks.peers import pytorch


def main(part: str, rehearsal: bool) -> None:
    with device_for(rehearsal) as device:
        for benchmark in plan.benchmarks(part, device).values():
            pytorch.ours(prepare(benchmark.case, benchmark.setting))()


if __name__ == "__main__":
    main(sys.argv[1], "--rehearse" in sys.argv)
