"""Runs planned jobs from files to files, and skips those whose results already exist."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stereosr_kernels import __version__
from stereosr_models.files import Inputs
from stereosr_models.media import encoding, video
from stereosr_models.media.forms import FORMS, Pair, refitted
from stereosr_models.media.pictures import Picture
from stereosr_models.progress import counting
from stereosr_models.upscaling import picture_job, video_job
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
        remarks = [] if done else self._make(job, stamp)
        self.claimed |= {str(target).casefold(): job.sources[0] for target in job.targets}
        return Outcome(job.targets, [f"{job.sources[0]}: {remark}" for remark in remarks], already_done=done)

    def _stamp(self, job: Job) -> str:
        """Written into each result, so that a later run can tell whether it would make the same."""
        digest = hashlib.sha256(repr((self.settings, job.source_form, job.right_first, job.target_form)).encode())
        for source in job.sources:
            with source.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"{_STAMP}{digest.hexdigest()[:32]}"

    def _enlarge(
        self, job: Job, given: Sequence[Picture], *on_strip: Callable[[int], None]
    ) -> tuple[list[Picture], list[str]]:
        pair: Pair = (given[0], given[1]) if len(given) == 2 else FORMS[job.source_form].unpack(given[0])
        exchanged = self.swap_eyes != job.right_first
        (left, right), remarks = self.upscaler((pair[1], pair[0]) if exchanged else pair, *on_strip)
        left, right = (refitted(view, job.source_form, job.target_form) for view in (left, right))
        # Two files keep their own names, and so their own views. Any other form gets the eyes in their proper places.
        by_name = self.swap_eyes and job.source_form == job.target_form == "files"
        return FORMS[job.target_form].pack((right, left) if by_name else (left, right)), remarks

    def _make(self, job: Job, stamp: str) -> list[str]:
        if job.is_video:
            return video_job.run(job, stamp, lambda given: self._enlarge(job, given), self.upscaler.ensemble.scale)
        with counting("strip") as on_strip:
            return picture_job.run(job, stamp, lambda given: self._enlarge(job, given, on_strip))
