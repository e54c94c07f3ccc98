"""Puts the packets of all tracks on one clock, and finds a file that ends early."""

import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from stereosr_models.media import video, video_bytes

BROADCAST = ("mpegts", "mpeg")
"""Containers whose clock starts anywhere, and starts again where recordings were joined."""
_JUMP_SECONDS = 10
_MISSING_SECONDS = 1


class Clock:
    def __init__(self, path: Path, film: int) -> None:
        self.film = film
        starts: dict[int, Fraction] = {}
        ends: dict[int, Fraction] = {}
        damaged: dict[int, bool] = {}
        with video.open_video(path) as container:
            demuxer, stated = container.format.name, (container.duration or 0) / 1e6
            if (wanted := video_bytes.stated_size(path, demuxer)) > (size := path.stat().st_size):
                raise ValueError(f"it is truncated: it has {size:,} bytes of at least {wanted:,}")
            for packet, part in self._parts(container):
                if packet.size:
                    damaged[packet.stream.index] = packet.is_corrupt
                time = packet.dts if packet.pts is None else packet.pts
                if time is not None and (demuxer not in BROADCAST or packet.stream.type in ("video", "audio")):
                    start, end = time * packet.time_base, (time + (packet.duration or 0)) * packet.time_base
                    starts[part], ends[part] = min(starts.get(part, start), start), max(ends.get(part, end), end)
        if any(damaged.values()):
            raise ValueError("it is truncated: its last packet is incomplete")
        self.shifts = [Fraction(0)]
        if demuxer in BROADCAST and starts:
            self.shifts = [-starts[0]]
            for part in range(1, len(starts)):
                self.shifts.append(self.shifts[-1] + ends[part - 1] - starts[part])
        elif (found := float(ends.get(0, math.inf))) < stated - _MISSING_SECONDS:
            raise ValueError(f"it is truncated: it ends after {found:.1f} of {stated:.1f} seconds")

    def _parts(self, container: Any) -> Iterator[tuple[Any, int]]:
        """Each packet, with the number of times that the clock has started again."""
        last: dict[int, int] = {}
        parts: dict[int, int] = {}
        for packet in container.demux():
            index, dense = packet.stream.index, packet.stream.type in ("video", "audio")
            if container.format.name in BROADCAST and dense and packet.dts is not None:
                step = (packet.dts - last.get(index, packet.dts)) * packet.time_base
                parts[index] = parts.get(index, parts.get(self.film, 0)) + (not -0.1 < step < _JUMP_SECONDS)
                last[index] = packet.dts
            yield packet, parts.get(index, parts.get(self.film, 0))

    def packets(self, container: Any) -> Iterator[Any]:
        for packet, part in self._parts(container):
            if packet.size and (shift := round(self.shifts[min(part, len(self.shifts) - 1)] / packet.time_base)):
                packet.pts, packet.dts = (None if time is None else time + shift for time in (packet.pts, packet.dts))
            yield packet
