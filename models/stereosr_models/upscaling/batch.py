"""Runs planned jobs from files to files, and skips those whose results already exist."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from stereosr_kernels import __version__
from stereosr_models.files import Inputs, atomic_write
from stereosr_models.media import encoding, pictures, video
from stereosr_models.media.forms import FORMS, Pair
from stereosr_models.media.pictures import Picture
from stereosr_models.progress import progress_bar
from stereosr_models.upscaling.jobs import Job
from stereosr_models.upscaling.upscaler import Upscaler

_STAMP = "stereosr "


@dataclass
class Outcome:
    """What became of one pair."""

    outputs: tuple[Path, ...] = ()
    remarks: list[str] = field(default_factory=list)
    already_done: bool = False
    error: str | None = None


@contextlib.contextmanager
def _counting(unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with the number of steps in all."""
    with progress_bar(unit=unit) as bar:

        def step(total: int) -> None:
            bar.total = total or None
            bar.update()

        yield step


class Batch:
    def __init__(self, upscaler: Upscaler, swap_eyes: bool, jobs: list[Job]) -> None:
        self.upscaler, self.swap_eyes = upscaler, swap_eyes
        self.settings = repr((__version__, upscaler.digest(), swap_eyes))
        self.inputs = Inputs(source for job in jobs for source in job.sources)
        self.claimed: dict[str, Path] = {}

    def run(self, job: Job) -> Outcome:
        stamp, media = self._stamp(job), video if job.is_video else encoding
        comments = {target: media.read_comment(target) for target in job.targets if target.is_file()}
        for target in job.targets:
            self.inputs.check_output(target)
            if (first := self.claimed.get(str(target).casefold(), job.sources[0])) != job.sources[0]:
                raise ValueError(f"{job.sources[0]} and {first} would both be written to {target}")
            if not (comments.get(target, _STAMP) or "").startswith(_STAMP):
                raise ValueError(f"{target} exists and is not an earlier result; move it, or choose another output")
        done = all(comments.get(target) == stamp for target in job.targets)
        remarks = [] if done else self._video(job, stamp) if job.is_video else self._pictures(job, stamp)
        self.claimed |= {str(target).casefold(): job.sources[0] for target in job.targets}
        return Outcome(job.targets, [f"{job.sources[0]}: {remark}" for remark in remarks], already_done=done)

    def _stamp(self, job: Job) -> str:
        """Written into each result, so that a later run can tell whether it would make the same."""
        digest = hashlib.sha256(repr((self.settings, job.source_form, job.target_form)).encode())
        for source in job.sources:
            with source.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"{_STAMP}{digest.hexdigest()[:32]}"

    def _enlarge(
        self, job: Job, given: Sequence[Picture], *on_strip: Callable[[int], None]
    ) -> tuple[list[Picture], list[str]]:
        pair: Pair = (given[0], given[1]) if len(given) == 2 else FORMS[job.source_form].unpack(given[0])
        (left, right), remarks = self.upscaler((pair[1], pair[0]) if self.swap_eyes else pair, *on_strip)
        # Two files keep their own names, and so their own views. Any other form gets the eyes in their proper places.
        by_name = self.swap_eyes and job.source_form == job.target_form == "files"
        return FORMS[job.target_form].pack((right, left) if by_name else (left, right)), remarks

    def _pictures(self, job: Job, stamp: str) -> list[str]:
        if job.source_form == "mpo":
            given = [*pictures.read_eyes(job.sources[0])]
        else:
            given = [pictures.read_picture(source, FORMS[job.source_form].grid) for source in job.sources]
        try:
            with _counting("strip") as on_strip:
                results, remarks = self._enlarge(job, given, on_strip)
        except ValueError as error:
            raise ValueError(f"{' and '.join(map(str, job.sources))}: {error}") from error
        if job.target_form in ("mpo", "jps"):
            files = [encoding.encode_jpeg(results, stamp)]
        else:
            with ThreadPoolExecutor(len(results)) as threads:
                files = list(threads.map(encoding.encode_png, results, [stamp] * len(results)))
        for target, data in zip(job.targets, files, strict=True):
            with atomic_write(target) as file:
                file.write(data)
        return remarks

    def _video(self, job: Job, stamp: str) -> list[str]:
        remarked: list[str] = []

        def change(frames: list[Picture]) -> list[Picture]:
            results, remarks = self._enlarge(job, frames)
            remarked.extend(remarks[-1:])
            return results

        with _counting("frame") as on_frame:
            video.transform(job.sources, job.targets, FORMS[job.source_form].grid, stamp, change, on_frame)
        return [f"{len(remarked)} frames needed care; in the first, {remarked[0]}"] if remarked else []
