"""Walking a JSON document one value at a time, so that a long list need not fit in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from memfit.core.errors import InputError
from memfit.data.reading.files import File

_NOT_SPACE = re.compile(r"\S")
_LONGEST_TOKEN = 32


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(members)
    if len(fields) < len(members):
        for name, value in members:
            if fields[name] != value:
                raise ValueError(f"one object has two values for {name!r}")
    return fields


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)  # A raw tab in a string can mean only one thing.


def not_json(where: str, error: Exception) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{where}: this JSON cannot be read ({error}). Mend or remove it.")
    found = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return InputError(f"{where}: this is not valid JSON: {cause}, {f'at {found!r}' if found else 'at its end'}.")


class Scanner:
    def __init__(self, file: File) -> None:
        self._name = file.name
        self._pieces = file.pieces()
        self._text = ""
        self._place = 0
        self._line = 1

    def where(self) -> str:
        self.peek()
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._place)):
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def accept(self, character: str) -> bool:
        is_next = self.peek() == character
        self._place += is_next
        return is_next

    def expect(self, *characters: str) -> None:
        if (found := self.peek()) not in characters:
            cause = f"found {found!r}" if found else "the file ends. It may have been cut short"
            expected = " or ".join(map(repr, characters))
            raise InputError(f"{self.where()}: this is not valid JSON: expected {expected}, but {cause}.")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if may_be_cut and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._place, error.pos)
                raise not_json(f"{self._name}, line {line}", error) from error
            except (ValueError, RecursionError) as error:
                raise not_json(self.where(), error) from error
            if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():  # A number may go on.
                self._move_to(end)
                return value

    def members(self, closing: str) -> Iterator[None]:
        """Stops before each member of a list or an object that is already open. The caller reads the member."""
        while not self.accept(closing):
            if not self.peek():
                self.expect(closing)
            yield
            self.expect(",", closing)
            self.accept(",")

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed a few times, not once for each piece."""
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size >= len(self._text) - self._place:
                break
        if more:
            self._text, self._place = "".join([self._text[self._place :], *more]), 0
        return bool(more)
