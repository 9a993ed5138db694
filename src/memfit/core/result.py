"""What every result can do: show itself in a notebook, and save itself as a page."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

_Item = TypeVar("_Item")


class Renderer(Protocol):
    def save_html(self, result: Any, file: str | os.PathLike[str]) -> Path: ...
    def notebook_html(self, result: Any) -> str | None: ...
    def plain_text(self, result: Any) -> str: ...


class Result:
    load_renderer: ClassVar[Callable[[], Renderer]]
    """Reports are built on these types, so `memfit/__init__.py` supplies this."""

    def __init_subclass__(cls) -> None:
        """IPython looks class by class, and would take a dataclass's own `__repr__` before an inherited printer."""
        super().__init_subclass__()
        cls._repr_pretty_ = Result._repr_pretty_  # type: ignore[method-assign]

    def save_html(self, file: str | os.PathLike[str]) -> Path:
        """Write the page that `--html` does, and return its path."""
        return Result.load_renderer().save_html(self, file)

    def _repr_html_(self) -> str | None:
        return Result.load_renderer().notebook_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(Result.load_renderer().plain_text(self))


class Results(list[_Item], Result):
    """A sweep's results: a list that shows itself as one report."""
