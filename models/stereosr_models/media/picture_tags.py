"""Reads and writes the stereo tags of pictures."""

from pathlib import Path

from stereosr_models.media.packing import Packing


def stated_packing(path: Path) -> Packing | None:
    return None
