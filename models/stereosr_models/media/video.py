"""Video, one frame at a time, with its timing and sound kept. Needs PyAV."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from stereosr_models.files import atomic_path
from stereosr_models.media.pictures import Picture, check_size

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".wmv")
_KEPT_SUFFIXES = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_BT709, _UNTAGGED, _LIMITED_RANGE = 1, 2, 1


def _av() -> Any:
    try:
        return importlib.import_module("av")
    except ImportError as error:
        raise ValueError("video needs PyAV: install stereosr with its `video` extra") from error


def output_suffix(source: Path) -> str:
    """Older containers cannot hold H.264 with free timing."""
    return source.suffix.lower() if source.suffix.lower() in _KEPT_SUFFIXES else ".mkv"


def _open(path: Path) -> Any:
    # A playlist under a video's name must not reach the network.
    return _av().open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace")


def read_comment(path: Path) -> str | None:
    try:
        with _open(path) as container:
            return {key.lower(): value for key, value in container.metadata.items()}.get("comment")
    except _av().FFmpegError:
        return None


def _exact() -> Any:
    """FFmpeg's default conversions lose a level or two each time."""
    flags = _av().video.reformatter.Interpolation
    return flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT


def _as_picture(frame: Any) -> Picture:
    deep = max(component.bits for component in frame.format.components) > 8
    # Players take untagged HD for BT.709, and FFmpeg's converter would take it for BT.601.
    matrix = "ITU709" if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576) else None
    levels = frame.to_ndarray(format="rgb48le" if deep else "rgb24", src_colorspace=matrix, interpolation=_exact())
    return Picture(np.rot90(levels, round(frame.rotation / 90)))


class _Sound:
    """One track: copied, or made FLAC where the container cannot hold its codec."""

    def __init__(self, container: Any, track: Any) -> None:
        self.copied = track.codec_context.codec.canonical_name in container.supported_codecs
        if self.copied:
            self.stream = container.add_stream_from_template(track, opaque=True)
        else:
            self.stream = container.add_stream("flac", rate=track.rate, layout=f"{track.channels}c")
            self.stream.format = "s16" if track.format.bits <= 16 else "s32"
        self.stream.metadata.update(track.metadata)

    def convert(self, packet: Any, frames: Callable[[], list[Any]]) -> list[Any]:
        if not self.copied:
            return [encoded for frame in frames() for encoded in self.stream.encode(frame)]
        if packet.dts is None:  # The empty packet that ends a track.
            return []
        copy = _av().Packet(bytes(packet))
        copy.pts, copy.dts, copy.duration, copy.time_base = packet.pts, packet.dts, packet.duration, packet.time_base
        copy.is_keyframe, copy.stream = packet.is_keyframe, self.stream
        return [copy]

    def finish(self) -> list[Any]:
        return [] if self.copied else self.stream.encode(None)


class _Writer:
    def __init__(self, container: Any, source: Any) -> None:
        self.container, self.source = container, source.streams.video[0]
        codec = "libvpx-vp9" if container.format.name == "webm" else "libx264"
        # Lookahead would hold dozens of enlarged frames in memory.
        options = (
            {"crf": "20", "b": "0", "lag-in-frames": "4"} if "vpx" in codec else {"crf": "16", "rc-lookahead": "4"}
        )
        self.stream = container.add_stream(codec, rate=self.source.guessed_rate, options=options)
        self.stream.time_base = self.stream.codec_context.time_base = self.source.time_base
        self.sound = {track.index: _Sound(container, track) for track in source.streams.audio}
        self._early_sound: list[Any] | None = []
        self._durations: dict[int, int] = {}

    def add_sound(self, packet: Any, frames: Callable[[], list[Any]]) -> None:
        packets = self.sound[packet.stream.index].convert(packet, frames)
        if self._early_sound is None:
            self.container.mux(packets)
        else:  # The header cannot be written until a first frame gives the size.
            self._early_sound += packets

    def write(self, picture: Picture, source: Any, pts: int) -> None:
        deep = picture.levels.dtype == np.uint16
        frame = _av().VideoFrame.from_ndarray(np.ascontiguousarray(picture.levels), "rgb48le" if deep else "rgb24")
        if self._early_sound is not None:
            self._start(frame, deep, source)
        frame = frame.reformat(
            format=self.stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG", interpolation=_exact()
        )
        frame.pts, frame.time_base, self._durations[pts] = pts, self.source.time_base, source.duration
        self._mux(frame)

    def _start(self, frame: Any, deep: bool, source: Any) -> None:
        context, original = self.stream.codec_context, self.source.codec_context
        context.width, context.height = frame.width, frame.height
        context.pix_fmt = ("yuv444p" if frame.width % 2 or frame.height % 2 else "yuv420p") + "10le" * deep
        # Players guess an untagged matrix from the size, which has changed.
        context.colorspace, context.color_range = _BT709, _LIMITED_RANGE
        context.color_primaries, context.color_trc = original.color_primaries, original.color_trc
        aspect = self.source.sample_aspect_ratio or Fraction(1)
        context.sample_aspect_ratio = 1 / aspect if round(source.rotation / 90) % 2 else aspect
        packets, self._early_sound = self._early_sound, None
        self.container.mux(packets)

    def _mux(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self.container.mux(packet)

    def finish(self) -> None:
        self._mux(None)
        for track in self.sound.values():
            self.container.mux(track.finish())


def _frames(container: Any, grid: tuple[int, int], on_sound: Callable[[Any], None] | None = None) -> Iterator[Any]:
    stream = container.streams.video[0]
    check_size(min(stream.width, stream.height), max(stream.width, stream.height), grid)
    for packet in container.demux(stream, *(container.streams.audio if on_sound else ())):
        if packet.stream.index == stream.index:
            yield from packet.decode()
        elif on_sound:
            on_sound(packet)


def _count_frames(path: Path) -> int:
    with _open(path) as container:
        return sum(bool(packet.size) and not packet.is_discard for packet in container.demux(video=0))


def transform(
    sources: Sequence[Path],
    targets: Sequence[Path],
    grid: tuple[int, int],
    comment: str,
    change: Callable[[list[Picture]], list[Picture]],
    on_frame: Callable[[int], None],
) -> None:
    """Writes `change(a frame of each source)` to the targets, with the first source's timing and sound.

    After each frame it calls `on_frame` with the number of frames in all, or 0 if the file does not say.
    """
    av = _av()
    try:
        with contextlib.ExitStack() as stack:
            first, *others = (stack.enter_context(_open(path)) for path in sources)
            if not all(source.streams.video for source in (first, *others)):
                raise ValueError("it holds no video")
            if others and len(set(counts := [_count_frames(path) for path in sources])) > 1:
                raise ValueError(f"the two videos differ in length: {counts[0]} and {counts[1]} frames")
            writers = []
            for target in targets:
                partial = stack.enter_context(atomic_path(target))
                container = stack.enter_context(av.open(f"file:{partial}", "w", _KEPT_SUFFIXES[target.suffix]))
                container.metadata["comment"] = comment
                writers.append(_Writer(container, first))

            def on_sound(packet: Any) -> None:
                frames = functools.cache(packet.decode)  # A decoder must see each packet only once.
                for writer in writers:
                    writer.add_sound(packet, frames)

            stream, pts = first.streams.video[0], None
            timelines = [_frames(first, grid, on_sound), *(_frames(other, grid) for other in others)]
            for frames in itertools.zip_longest(*timelines):
                if None in frames:
                    raise ValueError("the two videos differ in length")
                # AVI gives no usable times for reordered frames.
                if frames[0].pts is not None and first.format.name != "avi":
                    pts = frames[0].pts
                else:
                    pts = 0 if pts is None else pts + round(1 / stream.guessed_rate / stream.time_base)
                given = [_as_picture(frame) for frame in frames]
                check_size(given[0].levels.shape[1], given[0].levels.shape[0], grid)
                for writer, picture in zip(writers, change(given), strict=True):
                    writer.write(picture, frames[0], pts)
                on_frame(stream.frames)
            if pts is None:
                raise ValueError("it holds no frames")
            for writer in writers:
                writer.finish()
    except (av.FFmpegError, ValueError) as error:
        raise ValueError(f"cannot convert {sources[0]}: {getattr(error, 'strerror', error)}") from error
