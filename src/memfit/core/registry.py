"""The things of one kind that a flag can name, found by listing a folder. So a new one is one new file."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

_Entry = TypeVar("_Entry")
_PACKAGE = Path(__file__).parents[1]


class Registry(Mapping[str, _Entry]):
    """Each file of `folder` that is not private defines one, as `attribute`. `causal_lm.py` is named `causal-lm`.

    `elsewhere` gives the modules of those that have a package of their own. Nothing is imported until it is looked up.
    """

    def __init__(self, folder: str, attribute: str, **elsewhere: str) -> None:
        found = pkgutil.iter_modules([str(_PACKAGE.joinpath(*folder.split(".")))])
        files = [file.name for file in found if not file.ispkg]
        self._modules = {name.replace("_", "-"): f"{folder}.{name}" for name in files if name[0] != "_"} | elsewhere
        self._attribute = attribute

    def __getitem__(self, name: str) -> _Entry:
        return getattr(importlib.import_module(f"{_PACKAGE.name}.{self._modules[name]}"), self._attribute)

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)
