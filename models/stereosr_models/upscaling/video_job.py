"""Runs one job whose files are videos."""

from collections.abc import Callable

from stereosr_models.media import video
from stereosr_models.media.forms import FORMS
from stereosr_models.media.pictures import Picture
from stereosr_models.progress import counting
from stereosr_models.upscaling.jobs import Job


def run(
    job: Job, stamp: str, enlarge: Callable[[list[Picture]], tuple[list[Picture], list[str]]], scale: int
) -> list[str]:
    """Writes the targets with `stamp` as their comment, and gives remarks for the user."""
    remarked: list[str] = []

    def change(frames: list[Picture]) -> list[Picture]:
        results, remarks = enlarge(frames)
        remarked.extend(remarks[-1:])
        return results

    with counting("frame") as on_frame:
        video.transform(job.sources, job.targets, FORMS[job.source_form].grid, stamp, change, on_frame)
    return [f"{len(remarked)} frames needed care; in the first, {remarked[0]}"] if remarked else []
