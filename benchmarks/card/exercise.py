"""Launches every kernel, forward and backward, at sizes that leave partial tiles: the work for compute-sanitizer."""

import sys

from benchmarks.card.devices import device_for
from benchmarks.card.plan import TOY, shallow_network
from benchmarks.case import Setting, Size, prepare
from benchmarks.peers import pytorch


def main(rehearsal: bool) -> None:
    with device_for(rehearsal) as device:
        for name in ("cvhssr-t", "swinfsr-s"):
            for backward in (False, True):
                setting = Setting(TOY if rehearsal else Size(1, 13, 37), "bf16", backward, device)
                results = pytorch.ours(prepare(shallow_network(name, rehearsal), setting))()
                if not all(value.isfinite().all() for value in results.values()):
                    sys.exit(f"{name} gave values that are not finite")


if __name__ == "__main__":
    main("--rehearse" in sys.argv)
