"""Works out which files to read as which views, and where their results go."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stereosr_models.media import naming, picture_tags, pictures, video, video_tags
from stereosr_models.media.forms import FORMS
from stereosr_models.media.listing import list_files
from stereosr_models.media.packing import SEPARATE, Packing

_CROSSED = Packing("side-by-side", right_first=True)
_PACKING_OF_SUFFIX = {".mpo": Packing(SEPARATE), ".jps": _CROSSED, ".pns": _CROSSED}
_SUFFIXES = (*pictures.SUFFIXES, *_PACKING_OF_SUFFIX, *video.SUFFIXES)
_MOST_NAMED = 3


class Job(NamedTuple):
    sources: tuple[Path, ...]
    source_form: str
    targets: tuple[Path, ...]
    target_form: str
    right_first: bool = False
    """Whether the source's tag puts the right view first."""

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

    def _list(self, root: Path) -> tuple[list[Path], list[str]]:
        files, others, complaints = list_files(root, _SUFFIXES, self.output)
        if others:
            more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
            names = ", ".join(map(str, others[:_MOST_NAMED]))
            warnings.warn(f"passed over, as no known kind of picture or video: {names}{more}", stacklevel=1)
        return files, complaints

    def _folder(self, root: Path) -> Iterator[Job | str]:
        views, (paths, unreadable) = [], self._list(root)
        yield from unreadable
        # Stereo cameras store a flat JPEG beside each MPO.
        shots = {path.with_suffix("") for path in paths if path.suffix.lower() == ".mpo"}
        for path in paths:
            if path.suffix.lower() in (".jpg", ".jpeg") and path.with_suffix("") in shots:
                continue
            relative = path.relative_to(root)
            if (named := naming.identify(relative)) and not (self.layout or _known_packing(path)):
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

        views = []
        for eye, root in enumerate(roots):
            paths, unreadable = self._list(root)
            yield from unreadable
            views += [(scene(path.relative_to(root)), eye, path) for path in paths]
        pairs, complaints = naming.pair_up(views)
        yield from complaints
        for pair in pairs.values():
            yield self._job(pair, self.output / pair[0].relative_to(roots[0]).parent)

    def _job(self, sources: tuple[Path, ...], folder: Path, name: str | None = None) -> Job | str:
        first, last = sources[0], sources[-1]
        source_form, right_first = ("files", False) if len(sources) == 2 else self._packing(first)
        target_form = self.form or _usual_form(first, source_form)
        if _is_video(first) != _is_video(last):
            return f"give two pictures or two videos, not {first} and {last}"
        if _is_video(first) and FORMS[target_form].suffix != ".png":
            return f"{first} is a video, which cannot be written as {target_form}"
        if target_form != "files":
            scene = naming.identify(Path(first.name)) if len(sources) == 2 else None
            stems = [name or (scene[0][0] if scene and scene[0] else first.stem)]
        elif first.stem.casefold() == last.stem.casefold():  # Some file systems ignore case.
            stems = [f"{first.stem}_L", f"{last.stem}_R"]
        else:
            stems = [first.stem, last.stem]
        targets = tuple(folder / f"{stem}{_suffix(first, target_form)}" for stem in stems)
        return Job(sources, source_form, targets, target_form, right_first)

    def _packing(self, path: Path) -> Packing:
        """A given layout overrides the file's tag, and that its suffix. The tag still tells which eye comes first."""
        stated = _known_packing(path)
        if stated is None:  # A single picture can then only be a pair if it is an MPO, whatever its suffix.
            return Packing(self.layout or SEPARATE)
        return stated._replace(layout=self.layout) if self.layout and stated.layout != SEPARATE else stated


def _known_packing(path: Path) -> Packing | None:
    tags = video_tags if _is_video(path) else picture_tags
    return tags.stated_packing(path) or _PACKING_OF_SUFFIX.get(path.suffix.lower())


def _usual_form(path: Path, source_form: str) -> str:
    if source_form == SEPARATE:
        return "side-by-side" if _is_video(path) else "mpo"
    suffix = path.suffix.lower()
    return suffix[1:] if source_form != "files" and suffix in (".jps", ".pns") else source_form


def _suffix(source: Path, form: str) -> str:
    return video.output_suffix(source) if _is_video(source) else FORMS[form].suffix
