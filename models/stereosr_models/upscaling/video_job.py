"""Runs one job whose files are videos."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from stereosr_models.media import video
from stereosr_models.media.forms import FORMS, view_stretch
from stereosr_models.media.packing import SEPARATE
from stereosr_models.media.pictures import Picture
from stereosr_models.media.video_muxer import Muxer
from stereosr_models.media.video_reader import Reader
from stereosr_models.media.video_segments import MAX_SIDE, Encoding, Segments
from stereosr_models.media.video_tags import read_tags
from stereosr_models.progress import progress_bar
from stereosr_models.upscaling.jobs import Job
from stereosr_models.upscaling.repair import GAVE_UP

Enlarge = Callable[[list[Picture]], tuple[list[Picture], list[str]]]


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    errors = (video.pyav().FFmpegError, ValueError)
    try:
        yield
    except errors as error:
        raise ValueError(f"cannot convert {path}: {getattr(error, 'strerror', error)}") from error


def _readers(job: Job) -> list[Reader]:
    separate = job.source_form == SEPARATE
    grid, readers = (1, 1) if separate else FORMS[job.source_form].grid, []
    for path in job.sources:
        with _blaming(path):
            if separate and read_tags(path).packing is None:
                raise ValueError("it is one video: give the right view too, or a layout if it shows both")
            readers += [Reader(path, grid, view) for view in range(1 + separate)]
    return readers


def _check(job: Job, readers: list[Reader], scale: int) -> None:
    if len(readers[0]) != len(readers[-1]):
        raise ValueError(f"the two videos differ in length: {len(readers[0])} and {len(readers[-1])} frames")
    grid = (1, 1) if len(readers) == 2 else FORMS[job.source_form].grid
    stretch = view_stretch(job.source_form, job.target_form)[::-1]
    width, height = (
        int(side // views * scale * factor) * new_views
        for side, views, factor, new_views in zip(
            readers[0].size, grid, stretch, FORMS[job.target_form].grid, strict=True
        )
    )
    if max(width, height) > MAX_SIDE:
        raise ValueError(
            f"the result would be {width}x{height}, past the encoder's limit of {MAX_SIDE:,} a side; "
            "choose a smaller scale or another form"
        )


def _enlarge_the_rest(readers: list[Reader], segments: Segments, encoding: Encoding, enlarge: Enlarge) -> list[str]:
    remarked: list[str] = []
    done = segments.frames_done

    def frames() -> Iterator[list[Picture]]:
        given = zip(*(reader.pictures(done) for reader in readers), strict=True)
        with progress_bar(given, unit="frame", initial=done, total=len(readers[0])) as bar:
            for pictures in bar:
                results, remarks = enlarge(list(pictures))
                remarked.extend(remarks[-1:])
                if GAVE_UP in remarks:
                    segments.note(f"in some frames, {GAVE_UP}")
                yield results

    segments.add(frames(), encoding)
    remarks = [f"resumed after frame {done} of {len(readers[0])}"] if done else []
    return (
        remarks
        + segments.notes
        + [f"{len(remarked)} frames needed care; in the first, {first}" for first in remarked[:1]]
    )


def run(job: Job, stamp: str, enlarge: Enlarge, scale: int) -> list[str]:
    """Writes the targets with `stamp` as their comment, and gives remarks for the user."""
    readers = _readers(job)
    first = readers[0]
    with _blaming(first.path):
        _check(job, readers, scale)
        muxers = [Muxer(first, target) for target in job.targets]
        aspect = first.tags.pixel_aspect(job.source_form)
        encoding = Encoding(
            first.tags, job.target_form, first.rate, 1 / aspect if first.tags.orientation[0] else aspect
        )
        segments = Segments(job.targets)
        with segments.claim(stamp):
            try:
                remarks = _enlarge_the_rest(readers, segments, encoding, enlarge)
                for track, muxer in enumerate(muxers):
                    muxer.write(segments, track, encoding, stamp)
            except KeyboardInterrupt:
                done = f"frame {segments.frames_done} of {len(first)}"
                raise KeyboardInterrupt(f"stopped after {done} of {first.path}; the same command resumes") from None
    remarks += [remark for reader in readers for remark in reader.remarks]
    if left_out := dict.fromkeys(name for muxer in muxers for name in muxer.left_out):
        remarks.append(f"left out of the result: {', '.join(left_out)}")
    return list(dict.fromkeys(remarks))
