"""What a file holds for each task, once its format and columns are understood. `where` names its file and line."""

from pathlib import Path
from typing import Any, NamedTuple


class Text(NamedTuple):
    """A document, or one piece of a longer one."""

    where: str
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


class Labelled(NamedTuple):
    where: str
    text: str
    pair: str | None
    label: str
    """In one spelling, however it was saved: 1, 1.0 and " 1 " are all "1"."""


class Question(NamedTuple):
    where: str
    question: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each one's first character in the context, and its text. Empty where there is no answer."""


class Picture(NamedTuple):
    where: str
    image: Path | bytes
    label: str


Record = Text | Chat | Pair | Labelled | Question | Picture
