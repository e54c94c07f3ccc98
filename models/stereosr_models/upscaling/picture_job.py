"""Runs one job whose files are pictures."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from stereosr_models.files import atomic_write
from stereosr_models.media import encoding, pictures
from stereosr_models.media.forms import FORMS
from stereosr_models.media.packing import SEPARATE
from stereosr_models.media.pictures import Picture
from stereosr_models.upscaling.jobs import Job


def run(job: Job, stamp: str, enlarge: Callable[[list[Picture]], tuple[list[Picture], list[str]]]) -> list[str]:
    """Writes the targets with `stamp` as their comment, and gives remarks for the user."""
    if job.source_form == SEPARATE:
        given = [*pictures.read_eyes(job.sources[0])]
    else:
        given = [pictures.read_picture(source, FORMS[job.source_form].grid) for source in job.sources]
    try:
        results, remarks = enlarge(given)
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
