"""What every benchmark runs with: its options, the lines that it yields, and processes to measure in."""

import math
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Lines = Iterator[str]

_T = TypeVar("_T")
_ISOLATED_SECONDS, _ISOLATED_RAM_BYTES = 120, 12 * 2**30


@dataclass(frozen=True)
class Options:
    quick: bool = False
    cases: Sequence[str] = ()

    def some(self, items: Iterable[_T]) -> list[_T]:
        """All of them, or only the first in a quick run."""
        return list(items)[: 1 if self.quick else None]


def table(title: str, header: str, rows: Iterable[Iterable[object]]) -> Lines:
    """`header` names the columns between bars. Each row appears as soon as it is measured."""
    yield f"\n## {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}"
    for row in rows:
        yield f"| {' | '.join(map(str, row))} |"


def target(what: str, reached: float, at_least: float = -math.inf, at_most: float = math.inf) -> str:
    """A target for a time is a ratio to a peer's in the same run, since seconds depend on the machine."""
    goal = f"at most {at_most:g}" if at_least == -math.inf else f"at least {at_least:g}"
    return f"\n{what}: {reached:.4g}. Target: {goal}, {'met' if at_least <= reached <= at_most else 'MISSED'}."


def mib(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:,.0f}"


def signed(error: float) -> str:
    return f"{error:+.2%}" if round(error, 4) else "0.00%"


def processor_seconds() -> float:
    """With those of the simulator's process."""
    import psutil  # Not at the top, so that the GPU check can report its absence by name.

    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def isolated(function: Callable[[str], _T], model_type: str) -> _T | str:
    """The function's result, or what went wrong. Some configs stay huge however they are cut, hence the limits."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_send, args=(theirs, function, model_type))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_ISOLATED_SECONDS) else f"took more than {_ISOLATED_SECONDS} s"
    except EOFError:
        return "the process died"
    finally:
        process.kill()
        process.join()


def _send(connection: Connection, function: Callable[[str], Any], model_type: str) -> None:
    from memfit.core.errors import SimulationError, summarise

    resource.setrlimit(resource.RLIMIT_DATA, (_ISOLATED_RAM_BYTES, _ISOLATED_RAM_BYTES))
    try:
        connection.send(function(model_type))
    except Exception as error:
        connection.send(summarise(error if isinstance(error, SimulationError) else error.__cause__ or error))
