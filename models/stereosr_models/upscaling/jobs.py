"""Works out which files to read as which views, and where their results go."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stereosr_models.media import naming, pictures, video
from stereosr_models.media.forms import FORMS

_FORM_OF_SUFFIX = {".mpo": "mpo", ".jps": "jps", ".pns": "pns"}
_SUFFIXES = (*pictures.SUFFIXES, *_FORM_OF_SUFFIX, *video.SUFFIXES)


class Job(NamedTuple):
    sources: tuple[Path, ...]
    source_form: str
    targets: tuple[Path, ...]
    target_form: str

    @property
    def is_video(self) -> bool:
        return _is_video(self.sources[0])


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES


class Planner(NamedTuple):
    output: Path
    layout: str | None
    form: str | None

    def plan(self, left: Path, right: Path | None) -> Iterator[Job | str]:
        """The jobs for the command's arguments, with a complaint in the place of each that cannot be made."""
        for path in filter(None, (left, right)):
            path.stat()
        if self.output.exists() and not self.output.is_dir():
            raise ValueError(f"{self.output} is a file, not a folder")
        if right is not None and self.layout is not None:
            raise ValueError("a layout is for files that hold both views, so give no right view with it")
        if right is not None and left.is_dir() != right.is_dir():
            raise ValueError(f"give two files or two folders, not {left} and {right}")
        if not left.is_dir():
            yield self._job((left,) if right is None else (left, right), self.output)
        elif right is None:
            yield from self._folder(left)
        else:
            yield from self._two_folders(left, right)

    def _folder(self, root: Path) -> Iterator[Job | str]:
        views, paths = [], naming.list_files(root, _SUFFIXES, self.output)
        # Stereo cameras store a flat JPEG beside each MPO.
        shots = {path.with_suffix("") for path in paths if path.suffix.lower() == ".mpo"}
        for path in paths:
            if path.suffix.lower() in (".jpg", ".jpeg") and path.with_suffix("") in shots:
                continue
            relative, whole = path.relative_to(root), self.layout or path.suffix.lower() in _FORM_OF_SUFFIX
            if not whole and (named := naming.identify(relative)):
                views.append(((named[0], _is_video(path)), named[1], path))
            else:
                yield self._job((path,), self.output / relative.parent)
        pairs, complaints = naming.pair_up(views)
        yield from complaints
        for (scene, _), pair in pairs.items():
            if self.form in (None, "files"):  # The output mirrors the input, which may keep the views in two folders.
                job = self._job(pair, self.output)
                yield job if isinstance(job, str) else job._replace(targets=tuple(self._mirror(p, root) for p in pair))
            else:
                yield self._job(pair, self.output.joinpath(*scene[:-1]), scene[-1] if scene else None)

    def _mirror(self, path: Path, root: Path) -> Path:
        return (self.output / path.relative_to(root)).with_suffix(_suffix(path, "files"))

    def _two_folders(self, *roots: Path) -> Iterator[Job | str]:
        def scene(relative: Path) -> naming.Scene:
            return (naming.identify(relative) or [(*relative.parent.parts, relative.stem)])[0]

        pairs, complaints = naming.pair_up(
            (scene(path.relative_to(root)), eye, path)
            for eye, root in enumerate(roots)
            for path in naming.list_files(root, _SUFFIXES, self.output)
        )
        yield from complaints
        for pair in pairs.values():
            yield self._job(pair, self.output / pair[0].relative_to(roots[0]).parent)

    def _job(self, sources: tuple[Path, ...], folder: Path, name: str | None = None) -> Job | str:
        first, last = sources[0], sources[-1]
        # A single picture can only be a pair if it is an MPO, whatever its suffix.
        source_form = "files" if len(sources) == 2 else _FORM_OF_SUFFIX.get(first.suffix.lower(), self.layout or "mpo")
        target_form = self.form or source_form
        if _is_video(first) != _is_video(last):
            return f"give two pictures or two videos, not {first} and {last}"
        if _is_video(first) and source_form == "mpo":
            return f"{first} is one video: give the right view too, or a layout if it shows both"
        if _is_video(first) and FORMS[target_form].suffix != ".png":
            return f"{first} is a video, which cannot be written as {target_form}"
        if target_form != "files":
            scene = naming.identify(Path(first.name)) if len(sources) == 2 else None
            stems = [name or (scene[0][0] if scene and scene[0] else first.stem)]
        elif first.stem.casefold() == last.stem.casefold():  # Some file systems ignore case.
            stems = [f"{first.stem}_L", f"{last.stem}_R"]
        else:
            stems = [first.stem, last.stem]
        return Job(
            sources, source_form, tuple(folder / f"{stem}{_suffix(first, target_form)}" for stem in stems), target_form
        )


def _suffix(source: Path, form: str) -> str:
    return video.output_suffix(source) if _is_video(source) else FORMS[form].suffix
