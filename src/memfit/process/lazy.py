"""Import functions from modules that load torch, without loading them. Python 3.15 has this as `lazy import`."""

import builtins
import pkgutil
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from memfit.core.patches import replacing


def lazy_imports() -> AbstractContextManager[None]:
    """Inside it, `from module import function` gives a stand-in, while type checkers see the function itself.

    Calling the stand-in imports the module here. Sending it to a worker imports the module there instead.
    """
    importer, real_import = sys._getframe(1).f_globals, builtins.__import__

    def lazy_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if globals is not importer:  # Another thread's.
            return real_import(name, globals, locals, fromlist, level)
        return SimpleNamespace(**{each: _LazyFunction(f"{name}:{each}") for each in fromlist})

    return replacing(builtins, __import__=lazy_import)


@dataclass(frozen=True)
class _LazyFunction:
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)
