"""Plain text, in pieces of bounded size or line by line."""

from collections.abc import Iterator

from memfit.core.errors import InputError
from memfit.core.job import Task
from memfit.data.reading.files import PIECE_CHARACTERS, File
from memfit.data.reading.notes import Notes
from memfit.data.reading.parts import EmptyError
from memfit.data.records import Record, Text


class PlainText:
    def __init__(self, file: File, line_by_line: bool) -> None:
        self._file = file
        self._line_by_line = line_by_line

    def kind(self, task: Task | None) -> type[Record]:
        if not any(piece.strip() for piece in self._file.pieces()):
            raise EmptyError
        if task not in (None, "causal-lm", "masked-lm"):
            raise InputError(
                f"{self._file.name} is plain text, which serves --task causal-lm or masked-lm, not {task}. If it is a "
                "table, give --text-column and --label-column: names, or numbers where it has no header."
            )
        return Text

    def records(self, task: Task, notes: Notes) -> Iterator[Record]:
        self.kind(task)
        return self._lines() if self._line_by_line else self._pieces()

    def label_names(self) -> None:
        return None

    def share_read(self) -> float:
        return self._file.share_read()

    def _lines(self) -> Iterator[Text]:
        for number, line in enumerate(self._file.lines(), 1):
            if text := line.strip():
                yield Text(f"{self._file.name}, line {number}", text)

    def _pieces(self) -> Iterator[Text]:
        line, held = 1, ""
        for piece in self._file.pieces():
            held += piece
            while len(held.rstrip()) > 2 * PIECE_CHARACTERS or len(held) > 4 * PIECE_CHARACTERS:
                end = _end_of_piece(held)
                yield Text(f"{self._file.name}, line {line}", held[:end], ends_document=False)
                line += held.count("\n", 0, end)
                held = held[end:]
        # Editors differ on how a file ends, which must not change the examples.
        yield Text(f"{self._file.name}, line {line}", held.rstrip() + "\n")


def _end_of_piece(text: str) -> int:
    """After a line end, or else before a space, which tokenizers join to the next word."""
    if (line_end := text.rfind("\n", 0, PIECE_CHARACTERS)) >= 0:
        return line_end + 1
    space = text.rfind(" ", 1, PIECE_CHARACTERS)
    return space if space > 0 else PIECE_CHARACTERS
