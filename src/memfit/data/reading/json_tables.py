"""JSON Lines, and JSON in the shapes that people export: a list, a wrapped list, pandas' columns, and SQuAD's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from memfit.core.errors import InputError
from memfit.data.reading.files import PIECE_CHARACTERS, File, format_suffix
from memfit.data.reading.json_scanner import DECODER, Scanner, not_json
from memfit.data.reading.names import KNOWN, ROW_NUMBERS, key
from memfit.data.reading.notes import Notes, excerpt
from memfit.data.reading.parts import Row

LINE_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances")

Values = Iterator[tuple[str, Any]]


def starts_as_json_lines(opening: str) -> bool:
    first, _, rest = opening.strip().partition("\n")
    with suppress(ValueError, RecursionError):
        return bool(rest) and isinstance(DECODER.decode(first), dict | list)
    return False


class JsonTable:
    def __init__(self, file: File) -> None:
        self.name = file.name
        self._file = file

    def class_names(self) -> dict[str, tuple[str, ...]]:
        return {}

    def share_read(self) -> float:
        return self._file.share_read()

    def rows(self, notes: Notes) -> Iterator[Row]:
        for where, value in self._lines(notes) if self._has_a_value_a_line() else _document(Scanner(self._file), notes):
            yield from _rows(where, value)

    def _has_a_value_a_line(self) -> bool:
        """By content first, since either suffix is used for either format."""
        opening = self._file.opening()
        if starts_as_json_lines(opening):
            return True
        first = opening.strip().partition("\n")[0].strip()
        is_document = (
            first == "{" or first.startswith("[") or (len(opening) < PIECE_CHARACTERS and first == opening.strip())
        )
        return format_suffix(self._file.path) in LINE_SUFFIXES and not is_document

    def _lines(self, notes: Notes) -> Values:
        for number, line in enumerate(self._file.lines(), 1):
            where, line = f"{self.name}, line {number}", line.strip()
            if line.startswith(("#", "//")):
                notes.skip(f"starting with {'#' if line[0] == '#' else '//'}, as a comment", where)
                continue
            while line:  # Joining files that lack a last line end leaves two values on a line.
                try:
                    value, end = DECODER.raw_decode(line)
                except (ValueError, RecursionError) as error:
                    raise not_json(where, error) from error
                line = line[end:].lstrip(", \t")
                if line and not isinstance(value, dict):
                    raise InputError(f"{where}: this is not valid JSON: {excerpt(line)} follows {excerpt(value)}.")
                yield where, value


def _document(scanner: Scanner, notes: Notes) -> Values:
    while scanner.peek():
        scanner.expect("[", "{")
        where = scanner.where()
        if scanner.accept("["):
            yield from _elements(scanner)
        elif scanner.accept("{"):
            yield from _object(scanner, where, notes)
        scanner.accept(",")


def _elements(scanner: Scanner) -> Values:
    for number, _ in enumerate(scanner.members("]"), 1):
        yield f"{scanner.where()}, item {number}", scanner.value()


def _object(scanner: Scanner, where: str, notes: Notes) -> Values:
    fields: dict[str, Any] = {}
    streamed = None
    for _ in scanner.members("}"):
        scanner.expect('"')
        name = scanner.value()
        scanner.expect(":")
        scanner.accept(":")
        if key(name) not in _WRAPPERS or not scanner.accept("["):
            fields[name] = scanner.value()
        elif scanner.peek() == "{":
            if streamed:
                raise _several_tables(where, [streamed, name])
            streamed = name
            yield from _elements(scanner)
        else:
            fields[name] = [value for _, value in _elements(scanner)]
    for name, value in fields.items():
        if streamed and isinstance(value, list) and value and isinstance(value[0], dict) and _has_known_name(value[0]):
            problem = f"{name} holds rows, as {streamed} does. Save each to a file of its own"
            notes.lose("Left out {} further list(s) of rows", where, problem)
    if not streamed and not any(key(name) in _WRAPPERS and value == [] for name, value in fields.items()):
        rows = _unwrap(fields, where)
        yield from [(where, fields)] if rows is None else ((f"{where}, item {n}", row) for n, row in enumerate(rows, 1))


def _unwrap(fields: dict[str, Any], where: str) -> list[Any] | None:
    """The rows that an object holds, or None if it is itself a row."""
    values = list(fields.values())
    if isinstance(fields.get("columns"), list) and isinstance(data := fields.get("data"), list):
        return [dict(zip(fields["columns"], row, strict=False)) if isinstance(row, list) else row for row in data]
    if any(_is_chat(value) for value in values) or "paragraphs" in fields or "qas" in fields:
        return None
    if values and all(isinstance(value, dict) for value in values):
        if all(str(index).isdigit() for value in values for index in value):
            indices = dict.fromkeys(index for value in values for index in value)
            return [{name: column.get(index) for name, column in fields.items()} for index in indices]
        return values if len(values) > 1 else None
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    tables = [name for name, value in lists.items() if isinstance(value[0], dict) and key(name) not in KNOWN]
    if len(tables) > 1:
        raise _several_tables(where, tables)
    if tables and (_has_known_name(lists[tables[0]][0]) or not _has_known_name(fields)):
        return lists[tables[0]]
    if not values or len(lists) < len(values):
        return None
    if len({len(value) for value in values}) > 1:
        lengths = ", ".join(f"{name} has {len(value)}" for name, value in lists.items())
        raise InputError(f"{where}: the columns differ in length: {lengths}. Give each one value for each row.")
    return [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]


def _several_tables(where: str, names: list[str]) -> InputError:
    return InputError(f"{where}: {' and '.join(names)} each hold a list of rows. Save each to a file of its own.")


def _has_known_name(fields: dict[str, Any]) -> bool:
    return any(key(name) in KNOWN and key(name) not in ROW_NUMBERS for name in fields)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & set(value[0]))
    )


def _rows(where: str, value: Any) -> Iterator[Row]:
    if isinstance(value, str):
        yield Row(where, {"text": value})
    elif _is_chat(value):
        yield Row(where, {"messages": value})
    elif not isinstance(value, dict):
        raise InputError(f'{where}: a row is an object such as {{"text": "..."}}, not {excerpt(value)}.')
    elif "qas" in value or _holds_questions(value.get("paragraphs")):
        yield from _squad_rows(where, value.get("paragraphs", [value]))
    elif value:
        yield Row(where, value)


def _holds_questions(paragraphs: Any) -> bool:
    return isinstance(paragraphs, list) and all(isinstance(paragraph, dict) for paragraph in paragraphs)


def _squad_rows(where: str, paragraphs: list[dict[str, Any]]) -> Iterator[Row]:
    for number, paragraph in enumerate(paragraphs, 1):
        questions = paragraph.get("qas")
        if not isinstance(questions, list) or not _holds_questions(questions) or "context" not in paragraph:
            raise InputError(f"{where}, paragraph {number}: SQuAD's paragraphs have a context and a list of qas.")
        for place, question in enumerate(questions, 1):
            cells = {name: question[name] for name in ("question", "answers") if name in question}
            if question.get("is_impossible") is True:
                cells["answers"] = []
            named = f"question {question['id']!r}" if "id" in question else f"paragraph {number}, question {place}"
            yield Row(f"{where}, {named}", {"context": paragraph["context"], **cells})
