"""A file, a folder or a hub data set, behind one interface. Opening one reads none of a file's content."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from memfit.core.data import Data
from memfit.core.errors import InputError, suggest
from memfit.core.job import Task
from memfit.core.units import MIB
from memfit.data.reading.class_folders import ClassFolders
from memfit.data.reading.files import File, format_suffix
from memfit.data.reading.folders import main_files, select
from memfit.data.reading.formats import TABLE_SUFFIXES, open_file, why_not_text
from memfit.data.reading.hub import HubTable
from memfit.data.reading.notes import Notes
from memfit.data.reading.parts import Part
from memfit.data.reading.pictures import holds_image
from memfit.data.reading.source import Source
from memfit.data.reading.splits import Split
from memfit.data.reading.tables import TablePart
from memfit.data.records import Picture, Record

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[^/\\]*)?")


def open_source(name: str, options: Data, split: Split = "train") -> Source:
    """`split` chooses within a folder or a hub data set that has splits. Anything else is read whole."""
    path = Path(name).expanduser()
    try:
        is_folder, is_file, exists = bool(name) and path.is_dir(), path.is_file(), bool(name) and path.exists()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    if is_folder:
        return _FolderSource(path, options, split)
    if is_file:
        return _FileSource(path, options)
    if exists:
        raise InputError(f"{name} is a pipe or a device, and memfit reads its data more than once. Save it to a file.")
    has_file_suffix = format_suffix(path) in (*TABLE_SUFFIXES, ".txt", ".md")
    if _HUB_NAME.fullmatch(name) and not has_file_suffix and not ("/" in name and path.parent.is_dir()):
        return _HubSource(name, options, split)
    beside = [str(entry) for entry in sorted(path.parent.glob("[!.]*"))] if name else []
    raise InputError(f"There is no file or folder {name!r}. {suggest(name, beside) if beside else 'Check the path.'}")


class _FileSource(Source):
    def __init__(self, path: Path, options: Data) -> None:
        super().__init__(str(path), options)
        self._file = File(path, options.encoding)
        self.path, self.files = None if self._file.unpacker else path, [path]

    @cached_property
    def _part(self) -> Part:
        return open_file(self._file, self._options)

    def _parts(self, task: Task | None, notes: Notes) -> Iterator[tuple[str, Part, int]]:
        yield self.name, self._part, self._size

    @cached_property
    def _size(self) -> int:
        return self._file.size_bytes

    def _digests(self) -> Iterator[bytes]:
        yield _digest(self._file, format_suffix(self._file.path))


class _FolderSource(Source):
    def __init__(self, path: Path, options: Data, split: Split) -> None:
        super().__init__(str(path), options)
        self._selection = select(path, split, options.legacy_reading)
        self._held_out = self._selection.held_out
        self._sort, self.files = main_files(self._selection.files)
        self._files = [File(file, options.encoding) for file in self.files]

    def _pass(self, task: Task, kind: type[Record], notes: Notes) -> Iterator[Record]:
        has_list = kind is Picture and self._sort == "tables of images"
        unlisted = {path.resolve() for path in self._selection.files if has_list and holds_image(path.name)}
        for record in super()._pass(task, kind, notes):
            if unlisted and isinstance(record, Picture) and isinstance(record.image, Path):
                unlisted.discard(record.image.resolve())
            yield record
        for path in sorted(unlisted):
            problem = f"{self.files[0]} has no label for it. Add one, or give that table in place of the folder"
            notes.lose("Left out {} image(s) that no table labels", str(path), problem)

    def _evaluation(self) -> Source:
        return _FolderSource(Path(self.name), self._options, "evaluation")

    @cached_property
    def _size(self) -> int:
        return sum(file.size_bytes for file in self._files)

    def _parts(self, task: Task | None, notes: Notes) -> Iterator[tuple[str, Part, int]]:
        selection, main = self._selection, {file.path for file in self._files}
        if selection.role:
            notes.say(self.name, f"read its {selection.role} split.")
        if self._sort != "tables of images":  # There the other files are the images that the tables name.
            for path in selection.unplaced:
                advice = (
                    "Move it out, or give it the name or the folder of a split, as in train-2.csv. If "
                    f"{selection.files[0]} is in no split either, rename it or its folder"
                )
                _leave_out(
                    path, "Left out {} file(s) in no split", f"it is in none of the folder's splits. {advice}", notes
                )
            for path in (path for path in selection.files if path not in main):
                what = f"Left out {{}} other file(s) in a folder of {self._sort}"
                if self._sort == "images" and format_suffix(path) in (".txt", ".md"):  # Notes and captions.
                    notes.count(what, str(path))
                else:
                    _leave_out(
                        path,
                        what,
                        f"the folder holds {self._sort}, and this is not one. Convert it or move it out",
                        notes,
                    )
        files = self._files
        if self._sort == "texts":
            for path in sorted(selection.root.rglob("[Rr][Ee][Aa][Dd][Mm][Ee].md")):
                notes.count("Left out {} README file(s)", str(path))
            files = [file for file in files if _is_text(file, notes)]
        if files and (self._sort == "images" or (self._sort == "texts" and task == "sequence-classification")):
            classes = ClassFolders(selection.root, files, self._sort == "images", self._options.legacy_reading)
            yield self.name, classes, self._size
            return
        for file in files:
            yield file.name, open_file(file, self._options, may_hide_a_table=False), file.size_bytes

    def _digests(self) -> Iterator[bytes]:
        selection = self._selection
        for path in [*selection.files, *selection.unplaced]:
            yield _digest(File(path), path.relative_to(self.name).as_posix())


class _HubSource(Source):
    def __init__(self, name: str, options: Data, split: Split) -> None:
        super().__init__(name, options)
        self._table = HubTable(name, split, options.legacy_reading)
        self._held_out = self._table.held_out
        self._part = TablePart(self._table, options, Path())

    def _evaluation(self) -> Source:
        return _HubSource(self.name, self._options, "evaluation")

    @cached_property
    def _size(self) -> int:
        return len(self._table)

    def _parts(self, task: Task | None, notes: Notes) -> Iterator[tuple[str, Part, int]]:
        yield self._table.name, self._part, self._size

    def _digests(self) -> Iterator[bytes]:
        yield self._table.digest()


def _leave_out(path: Path, what: str, problem: str, notes: Notes) -> None:
    if File(path).size_bytes:
        notes.lose(what, str(path), problem)


def _is_text(file: File, notes: Notes) -> bool:
    if cause := why_not_text(file):
        notes.lose("Left out {} file(s) of something other than text", file.name, f"it is {cause}")
    return not cause


def _digest(file: File, name: str) -> bytes:
    digest = hashlib.sha256(name.encode(errors="replace") + b"\0")
    with file.stored() as stream:
        while block := stream.read(MIB):
            digest.update(block)
    return digest.digest()
