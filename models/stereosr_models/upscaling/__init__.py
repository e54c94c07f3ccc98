"""Enlarges stereo pictures and video, from files to files."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from stereosr_kernels.runtime.checks import check_choice
from stereosr_models import bundled
from stereosr_models.checkpoints import published
from stereosr_models.ensemble import Ensemble, Weights
from stereosr_models.files import Inputs, PathLike, atomic_write, describe_error
from stereosr_models.media import pictures, video
from stereosr_models.media.forms import FORMS, LAYOUTS, Pair
from stereosr_models.media.pictures import Picture
from stereosr_models.progress import progress_bar
from stereosr_models.upscaling.jobs import Job, Planner
from stereosr_models.upscaling.upscaler import Upscaler

_STAMP = "stereosr "


@dataclass
class Outcome:
    """What became of one pair."""

    outputs: tuple[Path, ...] = ()
    remarks: list[str] = field(default_factory=list)
    already_done: bool = False
    error: str | None = None


class UpscaleError(ValueError):
    """Some pairs failed. All others were written; `outcomes` tells which."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        errors = [outcome.error for outcome in outcomes if outcome.error]
        super().__init__(errors[0] if len(outcomes) == 1 else f"{len(errors)} of {len(outcomes)} failed: {errors[0]}")
        self.outcomes = outcomes


def upscale(
    left: PathLike,
    right: PathLike | None = None,
    *,
    output: PathLike,
    weights: Weights | Sequence[Weights] | None = None,
    scale: int | None = None,
    layout: str | None = None,
    form: str | None = None,
    swap_eyes: bool = False,
    flips: bool = False,
    repair: bool = True,
    align: bool = True,
    memory: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Enlarges two views, one file that holds both, or folders of either, into the folder `output`.

    The options are those of `stereosr upscale`. A pair that fails does not stop the others: `UpscaleError` is raised at
    the end. A result that was already made from the same input and settings is not made again.
    """
    for name, value, choices in (("layout", layout, LAYOUTS), ("form", form, tuple(FORMS))):
        if value is not None:
            check_choice(name, value, choices)
    planned = list(Planner(Path(output), layout, form).plan(Path(left), None if right is None else Path(right)))
    if not planned:
        raise ValueError(f"{left} holds no pictures or videos")
    folder = next(path for path in (Path(output).absolute(), *Path(output).absolute().parents) if path.exists())
    if not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write to {folder}")
    upscaler = Upscaler(
        Ensemble(_usual_weights(scale) if weights is None else weights, scale, flips, device, precision),
        repair,
        align,
        memory,
    )
    batch, outcomes = _Batch(upscaler, swap_eyes, [job for job in planned if isinstance(job, Job)]), []
    for job in progress_bar(planned, unit="pair"):
        try:
            outcomes.append(Outcome(error=job) if isinstance(job, str) else batch.run(job))
        except Exception as error:  # One pair must not stop the others.
            outcomes.append(Outcome(error=describe_error(error)))
        on_outcome(outcomes[-1])
    if any(outcome.error for outcome in outcomes):
        raise UpscaleError(outcomes)
    return outcomes


def _usual_weights(scale: int | None) -> Weights:
    try:
        return published.fetch("cvhssr-t", scale)
    except published.DownloadError as error:
        warnings.warn(f"using the small bundled weights, not the published CVHSSR-T: {error}", stacklevel=3)
        return bundled.NAME


@contextlib.contextmanager
def _counting(unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step, with the number of steps in all."""
    with progress_bar(unit=unit) as bar:

        def step(total: int) -> None:
            bar.total = total or None
            bar.update()

        yield step


class _Batch:
    def __init__(self, upscaler: Upscaler, swap_eyes: bool, jobs: list[Job]) -> None:
        self.upscaler, self.swap_eyes = upscaler, swap_eyes
        self.settings = repr((version("stereosr"), upscaler.digest(), swap_eyes))
        self.inputs = Inputs(source for job in jobs for source in job.sources)
        self.claimed: dict[str, Path] = {}

    def run(self, job: Job) -> Outcome:
        stamp, media = self._stamp(job), video if job.is_video else pictures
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
            files = [pictures.encode_jpeg(results, stamp)]
        else:
            with ThreadPoolExecutor(len(results)) as threads:
                files = list(threads.map(pictures.encode_png, results, [stamp] * len(results)))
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
