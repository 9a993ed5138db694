"""A file, a folder or a data set on the hub, as one stream of records. Opening one reads none of a file's content."""

import hashlib
import pkgutil
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.data import Data
from memfit.core.errors import InputError, suggest, summarise
from memfit.data.columns import Columns, Row, Table, spell
from memfit.data.files import TABLE_SUFFIXES, File, format_suffix
from memfit.data.folders import SplitName, choose_split, main_files, select, split_in
from memfit.data.formats import ANY_FORMAT, FORMATS, Format
from memfit.data.images import checked, holds_image
from memfit.data.labels import settle_spellings
from memfit.data.records import DESCRIPTIONS, LabelledImage, LabelledText, Notes, Record, Text
from memfit.data.tables import BATCH_ROWS, arrow_rows, class_names, open_table
from memfit.data.text import read_document, read_lines

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[^/\\]*)?")
_EMPTY = "Skipped {} empty file(s)"


def open_source(name: str, options: Data, is_evaluation: bool = False) -> "Source":
    """`is_evaluation` chooses within a folder or a hub data set that has splits. Anything else is read whole."""
    path = Path(name).expanduser()
    try:
        is_folder, is_file, exists = bool(name) and path.is_dir(), path.is_file(), bool(name) and path.exists()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    if is_folder:
        return _Folder(path, options, is_evaluation)
    if is_file:
        return Source(str(path), options, [path])
    if exists:
        raise InputError(f"{name} is a pipe or a device, and memfit reads its data more than once. Save it to a file.")
    has_file_suffix = format_suffix(path) in (*TABLE_SUFFIXES, ".txt", ".md")
    if _HUB_NAME.fullmatch(name) and not has_file_suffix and not ("/" in name and path.parent.is_dir()):
        return _Hub(name, options, is_evaluation)
    beside = [str(entry) for entry in sorted(path.parent.glob("[!.]*"))] if name else []
    raise InputError(f"There is no file or folder {name!r}. {suggest(name, beside) if beside else 'Check the path.'}")


class _Part(NamedTuple):
    """A file, a set of class folders or a split on the hub. Its records are read only if they are asked for."""

    name: str
    kind: type[Record]
    records: Iterable[Record]
    class_names: tuple[str, ...] | None = None


class Source:
    """A single file, unless it is of a subclass."""

    held_out: SplitName | None = None
    """The split that it has for evaluation."""

    def __init__(self, name: str, options: Data, paths: list[Path]) -> None:
        self.name, self._options = name, options
        self.files = [File(path, options.encoding) for path in paths]
        self._done, self._current = 0, File(Path())
        self._columns = lru_cache(maxsize=1)(self._find_columns)  # The first file is asked about several times.

    def kind(self, format: Format) -> type[Record]:
        for part in self._parts(format, Notes()):
            return part.kind
        raise InputError(f"{self.name} is empty: it has no text, and no rows under a header. Give data to train on.")

    def records(self, format: Format, notes: Notes) -> Iterator[Record]:
        records = self._read(format, self.kind(format), notes)
        return settle_spellings(records, notes, self._options.legacy_reading) if format.has_labels else records

    def progress(self) -> tuple[int, int]:
        """In bytes as stored, or in rows of a hub data set."""
        return min(self._done + self._current.read_bytes, self._size), self._size

    def signature(self) -> str:
        """Changes with the content and the flags that say how to read it. Checkpoints of raw bytes depend on it."""
        options = self._options
        flags = (options.encoding, options.text_column, options.pair_column, options.label_column, options.line_by_line)
        return hashlib.sha256(repr(flags).encode() + b"".join(self._digests())).hexdigest()

    def has_evaluation_split(self) -> bool:
        """Its loss picks the best checkpoint, which a test split must never do. Old runs took one that had labels."""
        if not (self.held_out == "test" and self._options.legacy_reading):
            return self.held_out == "validation"
        try:
            kind = self.kind(ANY_FORMAT)
        except InputError:
            return True
        format = next(one for one in (FORMATS["source-target"], *reversed(FORMATS.values())) if kind in one.kinds)
        try:
            test = open_source(self.name, self._options, is_evaluation=True)
            return test.kind(ANY_FORMAT) is kind and any(test.records(format, Notes()))
        except InputError:
            return False

    def _read(self, format: Format, kind: type[Record], notes: Notes) -> Iterator[Record]:
        record, self._done = None, 0
        for number, part in enumerate(self._parts(format, notes)):
            if part.kind is not kind:
                raise InputError(
                    f"{part.name} holds {DESCRIPTIONS[part.kind]}, but the files before it hold {DESCRIPTIONS[kind]}. "
                    "Keep one kind in the folder."
                )
            notes.class_names = notes.class_names if number else part.class_names
            for record in part.records:
                yield record
        self._done = self._size
        if record is None:
            raise InputError(" ".join([f"{self.name} has no example that can be used.", *notes.sentences()]))

    @cached_property
    def _size(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def _digests(self) -> Iterator[bytes]:
        return (file.digest(format_suffix(file.path)) for file in self.files)

    def _parts(self, format: Format, notes: Notes) -> Iterator[_Part]:
        return self._file_parts(self.files, format, notes)

    def _file_parts(self, files: list[File], format: Format, notes: Notes) -> Iterator[_Part]:
        for file in self._in_turn(files):
            columns = self._columns(file)
            if columns and columns.names:
                yield _table_part(columns, format, notes)
            elif columns or not any(piece.strip() for piece in file.pieces()):
                notes.count(_EMPTY, file.name)
            elif format.kinds and Text not in format.kinds:
                raise InputError(
                    f"{file.name} is plain text, which is for --task causal-lm or masked-lm, not {format.task}. If it "
                    "is a table, give --text-column and --label-column: names, or numbers where it has no header."
                )
            else:
                yield _Part(file.name, Text, read_lines(file) if self._options.line_by_line else read_document(file))

    def _find_columns(self, file: File) -> Columns | None:
        table = open_table(file, self._options, may_lack_suffix=file.name == self.name)
        return table and Columns(table._replace(folder=file.path.parent), self._options)

    def _in_turn(self, files: list[File]) -> Iterator[File]:
        for file in files:
            self._current = file
            yield file
            self._done += file.size_bytes


def _table_part(columns: Columns, format: Format, notes: Notes) -> _Part:
    layout = format.layout(columns)
    names = columns.class_names.get(layout.parts["label"]) if "label" in layout.parts else None
    return _Part(columns.table.name, layout.kind, format.records(columns, layout, notes), names)


class _Folder(Source):
    def __init__(self, path: Path, options: Data, is_evaluation: bool) -> None:
        self._selection = select(path, is_evaluation, options.legacy_reading)
        self._content, paths = main_files(self._selection.files)
        super().__init__(str(path), options, paths)
        self.held_out = self._selection.held_out

    def _digests(self) -> Iterator[bytes]:
        paths = [*self._selection.files, *self._selection.unplaced]
        return (File(path).digest(path.relative_to(self.name).as_posix()) for path in paths)

    def _read(self, format: Format, kind: type[Record], notes: Notes) -> Iterator[Record]:
        has_list = kind is LabelledImage and self._content == "tables of images"
        unlisted = {path.resolve() for path in self._selection.files if has_list and holds_image(path.name)}
        self._note_left_out(notes)
        for record in super()._read(format, kind, notes):
            if unlisted and isinstance(record, LabelledImage) and isinstance(record.image, Path):
                unlisted.discard(record.image.resolve())
            yield record
        for path in sorted(unlisted):
            problem = f"{self.files[0].name} has no label for it. Add one, or give that table in place of the folder"
            notes.lose("Left out {} image(s) that no table labels", str(path), problem)

    def _note_left_out(self, notes: Notes) -> None:
        selection, content = self._selection, self._content
        if selection.split:
            notes.say(self.name, f"read its {selection.split} split.")
        if content == "tables of images":  # There the other files are the images that the tables name.
            return
        for path in (path for path in selection.unplaced if File(path).size_bytes):
            problem = (
                "it is in none of the folder's splits. Move it out, or give it the name or the folder of a split, as "
                f"in train-2.csv. If {selection.files[0]} is in no split either, rename it or its folder"
            )
            notes.lose("Left out {} file(s) in no split", str(path), problem)
        for path in sorted(set(selection.files) - {file.path for file in self.files}):
            what = f"Left out {{}} other file(s) in a folder of {content}"
            if content == "images" and format_suffix(path) in (".txt", ".md"):  # Notes and captions.
                notes.count(what, str(path))
            elif File(path).size_bytes:
                notes.lose(what, str(path), f"the folder holds {content}, and this is not one. Convert or move it")
        for path in sorted(selection.root.rglob("[Rr][Ee][Aa][Dd][Mm][Ee].md")) if content == "texts" else ():
            notes.count("Left out {} README file(s)", str(path))

    def _parts(self, format: Format, notes: Notes) -> Iterator[_Part]:
        files = [file for file in self.files if self._content != "texts" or _is_text(file, notes)]
        if self._content == "images":
            if format.kinds and LabelledImage not in format.kinds:
                raise InputError(f"{self.name} holds images, which are for image-classification, not {format.task}.")
            yield self._class_folders(files, LabelledImage, notes)
        elif files and self._content == "texts" and LabelledText in format.kinds:
            yield self._class_folders(files, LabelledText, notes)
        else:
            yield from self._file_parts(files, format, notes)

    def _class_folders(self, files: list[File], kind: type[Record], notes: Notes) -> _Part:
        root, depth = self._selection.root, 0
        paths = [file.path.relative_to(root).parts for file in files]
        while len({parts[depth] for parts in paths}) == 1 and all(len(parts) > depth + 2 for parts in paths):
            depth += 1  # Unpacking an archive leaves one folder around the classes.
        labels = [spell(one[depth], self._options.legacy_reading) if len(one) > depth + 1 else None for one in paths]
        if not (names := set(filter(None, labels))):
            table = ", or add a metadata.csv with the columns file_name and label" if kind is LabelledImage else ""
            raise InputError(f"{root} has no labels. Put the files of each class in a folder named after it{table}.")

        def records() -> Iterator[Record]:
            notes.say(str(root), "each folder is a class, and each file in it an example.")
            for file, label in zip(self._in_turn(files), labels, strict=True):
                if label is None:
                    problem = "it is in no class folder. Move it into one"
                    notes.lose("Skipped {} file(s) in no class folder", file.name, problem)
                elif kind is LabelledImage:
                    yield checked(LabelledImage(file.name, file.path, label))
                elif text := "".join(file.pieces()).strip():
                    yield LabelledText(file.name, text, None, label)
                else:
                    notes.count(_EMPTY, file.name)

        by_number = all(name.isdecimal() for name in names)
        return _Part(self.name, kind, records(), tuple(sorted(names, key=lambda name: (len(name) * by_number, name))))


def _is_text(file: File, notes: Notes) -> bool:
    if cause := file.why_not_text():
        notes.lose("Left out {} file(s) of something other than text", file.name, f"it is {cause}")
    return not cause


class _Hub(Source):
    """`NAME`, `NAME:CONFIG` or `NAME:CONFIG:SPLIT`. `datasets` downloads it into the cache that all its users share."""

    def __init__(self, name: str, options: Data, is_evaluation: bool) -> None:
        super().__init__(name, options, [])
        repository, config, given = [*name.split(":", 2), "", ""][:3]
        sets = _load_dataset(repository, config or None)
        splits = {one: split for one in sets if (split := split_in(one))}
        split = choose_split(splits.values(), is_evaluation)
        alike = [one for one in splits if splits[one] == split]
        fitting = [given] if given else [one for one in alike if one == split] or alike
        if len(fitting) > 1 and not (is_evaluation or options.legacy_reading):
            example = f"{repository}:{config}:{fitting[0]}"
            raise InputError(f"{repository} has the training splits {', '.join(fitting)}. Name one, as in {example}.")
        chosen = next(iter(fitting or (sets if len(sets) == 1 else ())), None)
        if chosen not in sets:
            raise InputError(
                f"{repository} has no {given or ('validation' if is_evaluation else 'train')} split. Name one, as in "
                f"{repository}:{config}:SPLIT. {suggest(given, sets)}"
            )
        self.held_out = None if given or not fitting else choose_split(splits.values(), is_evaluation=True)
        self._others = [one for one in alike if one != chosen and not given]
        self._dataset, self._size = sets[chosen], len(sets[chosen])
        self._title = f"{repository}:{config}:{chosen}"
        self._hub_columns = Columns(Table(self._title, self._rows, class_names(self._dataset.data.schema)), options)

    def _rows(self, notes: Notes) -> Iterator[Row]:
        if self._others:
            notes.say(self._title, f"chosen over {', '.join(self._others)}. To use another, put it in the name.")
        batches = self._dataset.with_format("arrow").iter(BATCH_ROWS)  # As Arrow, images stay bytes.
        for number, row in enumerate(arrow_rows(self._title, batches)):
            self._done = number
            yield row

    def _digests(self) -> Iterator[bytes]:
        yield self._dataset._fingerprint.encode()

    def _parts(self, format: Format, notes: Notes) -> Iterator[_Part]:
        if self._size:
            yield _table_part(self._hub_columns, format, notes)


def _load_dataset(repository: str, config: str | None) -> Any:
    import datasets.packaged_modules

    missing = f"There is no file or folder {repository}"
    # Given the name of one of its own builders, such as `text`, it would read all of the working directory.
    if repository in {module.name for module in pkgutil.iter_modules(datasets.packaged_modules.__path__)}:
        raise InputError(f"{missing}. Give --data the path of the data, not its format.")
    with ExitStack() as restoring:  # Its bars would bury the run's own. Downloads still show theirs.
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            restoring.callback(datasets.enable_progress_bars)
        try:
            return datasets.load_dataset(repository, config)
        except Exception as error:  # It raises its own errors, the hub's, the network's and plain ValueErrors.
            is_config = "config" in str(error).lower()
            fix = f"Name a configuration, as in {repository}:NAME" if is_config else "Check the name and the network"
            raise InputError(f"{missing}, and the hub did not serve it ({summarise(error)}). {fix}.") from error
