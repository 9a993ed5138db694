"""The one way to replace another library's names. A target that has moved stops the run.

Skipping it would let the real function run: it would download weights, write files, or leave memory uncounted.
A name that only some releases have is patched under `if is_at_least(...)`, never under `hasattr`.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar
from unittest import mock

from memfit.core.errors import MemfitError, SimulationError

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])

patched: set[str] = set()
"""The full name of everything that has been replaced in this process."""
on_moved: list[Callable[[MemfitError], object]] = []
"""Called before the error is raised, so that a process can leave at once: a script might catch it."""


class PatchError(MemfitError):
    """No SimulationError, which the planner takes to rule out one recipe."""


def around(owner: Any, *names: str) -> Callable[[_Wrapper], _Wrapper]:
    """For the rest of the process. The decorated function gets the original, then its arguments."""

    def install(wrapper: _Wrapper) -> _Wrapper:
        _register(owner, *names)
        for name in names:
            _wrap(owner, name, wrapper)
        return wrapper

    return install


def replace(*owners: Any, **values: Any) -> None:
    """For the rest of the process. Of several owners, such as a module and its package, one must have each name."""
    for name, value in values.items():
        for owner in [each for each in owners if hasattr(each, name)] or owners:
            _register(owner, name)
            setattr(owner, name, value)


@contextmanager
def replacing(owner: Any, /, **values: Any) -> Iterator[None]:
    _register(owner, *values)
    with mock.patch.multiple(owner, **values):
        yield


def require(owner: Any, *names: str) -> None:
    """For names that a patch relies on and does not replace."""
    for name in names:
        if not hasattr(owner, name):
            stop_at_moved(f"{full_name(owner)}.{name}")


def stop_at_moved(target: str) -> NoReturn:
    package = target.partition(".")[0]
    release = f"{package} {_version(package)}".strip()
    error = PatchError(
        f"memfit has to patch {target}, and {release} has no such name. A forecast without that patch could be wrong, "
        f"so memfit stops. Upgrade memfit, or install a release of {package} that it supports."
    )
    for stop in on_moved:
        stop(error)
    raise error


def is_at_least(package: str, *release: int) -> bool:
    """Of a package that has been imported. One that gives no number, as a checkout may not, counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d+", _version(package))))
    return not numbers or numbers >= release


def full_name(owner: Any) -> str:
    if inspect.ismodule(owner):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def answering(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise SimulationError(reason)

    return refuse


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", ""))


def _register(owner: Any, *names: str) -> None:
    require(owner, *names)
    patched.update(f"{full_name(owner)}.{name}" for name in names)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    declared = inspect.getattr_static(owner, name, None)
    is_decorated = isinstance(declared, (classmethod, staticmethod))
    original = declared.__func__ if is_decorated else getattr(owner, name)

    @functools.wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(declared)(patch) if is_decorated else patch)
