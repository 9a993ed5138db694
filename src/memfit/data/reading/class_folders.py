"""A folder for each class, which holds its images or its texts, one to a file."""

from collections.abc import Iterator
from pathlib import Path

from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.data.reading.cells import CellError, located
from memfit.data.reading.files import File
from memfit.data.reading.labels import spell_label
from memfit.data.reading.notes import Notes
from memfit.data.reading.pictures import check_image
from memfit.data.records import Labelled, Picture, Record


class ClassFolders:
    def __init__(self, root: Path, files: list[File], holds_images: bool, is_legacy: bool) -> None:
        self._root = root
        self._files = files
        self._holds_images = holds_images
        self._files_read = 0
        paths = [file.path.relative_to(root).parts for file in files]
        depth = 0
        while len({parts[depth] for parts in paths}) == 1 and all(len(parts) > depth + 2 for parts in paths):
            depth += 1  # Unpacking an archive leaves one folder around the classes.
        self._labels = [spell_label(parts[depth], is_legacy) if len(parts) > depth + 1 else None for parts in paths]

    def kind(self, task: Task | None) -> type[Record]:
        if self._holds_images and task not in (None, "image-classification"):
            raise InputError(f"{self._root} holds images, which serve --task image-classification, not {task}.")
        if not self.label_names():
            raise InputError(
                f"{self._root} has no labels. Put the files of each class in a folder named after it"
                f"{', or add a metadata.csv with the columns file_name and label' * self._holds_images}."
            )
        return Picture if self._holds_images else Labelled

    def label_names(self) -> tuple[str, ...] | None:
        labels = {label for label in self._labels if label}
        by_number = all(label.isdecimal() for label in labels)
        return tuple(sorted(labels, key=lambda label: (len(label) * by_number, label))) or None

    def share_read(self) -> float:
        return self._files_read / len(self._files)

    def records(self, task: Task, notes: Notes) -> Iterator[Record]:
        self.kind(task)
        notes.say(str(self._root), "each folder is a class, and each file in it an example.")
        for self._files_read, (file, label) in enumerate(zip(self._files, self._labels, strict=True)):  # noqa: B020
            if label is None:
                notes.lose(
                    "Skipped {} file(s) in no class folder", file.name, "it is in no class folder. Move it into one"
                )
            elif self._holds_images:
                try:
                    check_image(file.path)
                except CellError as error:
                    raise located(file.name, error) from error
                yield Picture(file.name, file.path, label)
            elif text := "".join(file.pieces()).strip():
                yield Labelled(file.name, text, None, label)
            else:
                notes.count("Skipped {} empty file(s)", file.name)
