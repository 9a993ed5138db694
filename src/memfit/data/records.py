"""What reading yields: a record for each example, and notes on whatever was inferred, skipped or truncated."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from memfit.core.errors import InputError

Progress = Callable[[str, int, int | None], None]
"""Takes what is being done, how much of it is done, and the total if that is known."""


class Text(NamedTuple):
    """A document, or one piece of a longer one."""

    where: str
    """The file and line, as in every record."""
    text: str
    ends_document: bool = True


class Chat(NamedTuple):
    where: str
    messages: list[dict[str, Any]]
    """Each has a `role` (system, user, assistant or tool) and a `content`. One with `weight` 0 is not learned."""
    template_arguments: dict[str, Any]
    """Such as `tools`."""


class Pair(NamedTuple):
    """A source and its target, or a prompt and its completion."""

    where: str
    source: str
    target: str


class Question(NamedTuple):
    where: str
    question: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each one's first character in the context, and its text. Empty where there is no answer."""


class LabelledText(NamedTuple):
    where: str
    text: str
    pair: str | None
    label: str
    """In one spelling, however it was saved: 1, 1.0 and " 1 " are all "1"."""


class LabelledImage(NamedTuple):
    where: str
    image: Path | bytes
    label: str


Record = Text | Chat | Pair | Question | LabelledText | LabelledImage
DESCRIPTIONS: dict[type[Record], str] = {
    Text: "plain text",
    Chat: "chats",
    Pair: "sources and targets",
    Question: "questions about contexts",
    LabelledText: "labelled texts",
    LabelledImage: "images",
}


class RowError(Exception):
    """A row is malformed. Its reader adds the file and line."""


class UnusableRowError(Exception):
    """A row is well formed but of no use. The message goes on from "Skipped 3 rows"."""

    def __init__(self, reason: str, advice: str | None = "Fix or remove it") -> None:
        super().__init__(reason)
        self.advice = advice
        """None if nothing is lost: the row is empty, or is marked as not to be learned."""


class Notes:
    """Of one pass over the data, so that nothing is dropped or truncated silently."""

    def __init__(self, title: str = "", refuses_unusable: bool = False) -> None:
        self.examples = 0
        self.truncated: dict[str, str] = {}
        """For each length's flag, the first example that it truncated."""
        self.labels: dict[str, tuple[int, str]] = {}
        """How often each came, and where first."""
        self.class_names: tuple[str, ...] | None = None
        """Where the data itself names or orders its classes."""
        self._title, self._refuses_unusable = title, refuses_unusable
        self._choices: dict[str, tuple[int, str]] = {}
        self._rows: dict[str, tuple[int, str]] = {}
        self._examples: dict[str, tuple[int, str]] = {}

    def say(self, file: str, choice: str) -> None:
        """A choice made for a whole file. The same choice for many files is said once."""
        tally(self._choices, choice, file)

    def count(self, what: str, where: str) -> None:
        """`what` is a sentence with `{}` for the number, and `(s)` after the noun that it counts."""
        tally(self._rows, what, where)

    def lose(self, what: str, where: str, problem: str) -> None:
        """As `count`, for something that the user may have meant to train on. `problem` ends with what to do."""
        self._refuse(where, problem)
        self.count(what, where)

    def count_example(self, what: str, where: str) -> None:
        """`what` goes on from "3 of 10 examples"."""
        tally(self._examples, what, where)

    def lose_example(self, what: str, where: str, advice: str = "Fix or remove it") -> None:
        self._refuse(where, f"this is among the examples that {what}. {advice}")
        self.count_example(f"{what}, and are skipped", where)

    def truncate(self, flag: str, length: int, where: str) -> None:
        self.count_example(f"are truncated to {flag} {length:,}", where)
        self.truncated.setdefault(flag, where)

    def sentences(self) -> list[str]:
        said = []
        for choice, (count, first) in self._choices.items():
            said.append(f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {choice}")
        for what, (count, first) in self._rows.items():
            counted = what.replace("{}", f"{count:,}", 1).replace("(s)", "s" if count > 1 else "", 1)
            said.append(f"{counted} ({'first: ' if count > 1 else ''}{first}).")
        for what, (count, first) in self._examples.items():
            said.append(f"{self._title}: {count:,} of {self.examples:,} examples {what} (first: {first}).")
        return said

    def facts(self) -> dict[str, Any]:
        """What is cached with the examples."""
        labels = {"labels": self.labels, "class_names": self.class_names}
        return {"notes": self.sentences(), "truncated": self.truncated, **labels}

    def _refuse(self, where: str, problem: str) -> None:
        if self._refuses_unusable:
            raise InputError(f"{where}: {problem}. Or give --skip-unusable, which leaves out all that cannot be used.")


def tally(counts: dict[str, tuple[int, str]], what: str, where: str) -> None:
    count, first = counts.get(what, (0, where))
    counts[what] = count + 1, first


def excerpt(value: object, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."
