"""Start a process for each device here, and see that none outlives the others. Nothing here imports torch."""

import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from memfit.core.errors import InputError, MemfitError, WorkerError
from memfit.core.options import naming_flag
from memfit.core.units import parse_count
from memfit.process.worker import Worker, take_signals

MAX_LOCAL_RANKS = 16
_GRACE_SECONDS = 0.5  # A rank's death may be heard of later than the errors that it causes in the others.
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_R = TypeVar("_R")
_Outcome = tuple[int, Any, BaseException | None]


@dataclass(frozen=True)
class RankInfo:
    """One process's place among those of a run."""

    rank: int
    size: int
    local_rank: int
    """Its number on this machine, which is also its GPU's."""
    local_size: int
    meeting_file: str | None = None
    """Where processes that memfit started find each other. A launcher's are told by the environment."""

    @classmethod
    def from_launcher(cls) -> "RankInfo | None":
        """As `torchrun` and `accelerate launch` give it."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return None
        try:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        except ValueError:
            raise InputError("RANK, WORLD_SIZE and their LOCAL_ forms must be whole numbers, or be unset.") from None
        return cls(rank, size, *local)

    def devices(self, asked: str | int | None) -> int:
        with naming_flag("devices"):
            if asked is not None and parse_count(asked) != self.size:
                raise InputError(f"it is {asked}, and the launcher started {self.size} processes. Leave it out.")
        return self.size

    def device(self, kind: str) -> str:
        return kind if kind == "cpu" else f"{kind}:{self.local_rank}"


def run_on_ranks(
    count: int,
    environment: Mapping[str, str | None],
    function: Callable[[RankInfo], _R],
    *,
    listener: object = None,
    ends_all: Callable[[_R], bool] = lambda _: False,
) -> dict[int, _R]:
    """Each rank calls the function with its `RankInfo`. Returns their results, up to one that `ends_all`."""
    if count > MAX_LOCAL_RANKS:
        raise InputError(f"--devices is {count}, and memfit starts up to {MAX_LOCAL_RANKS} processes. Use torchrun.")
    outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()

    def call(worker: Worker, rank_info: RankInfo) -> None:
        try:
            outcomes.put((rank_info.rank, worker.call(function, rank_info), None))
        except BaseException as error:
            outcomes.put((rank_info.rank, None, error))

    with ExitStack() as stack:
        meeting_file = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="memfit-")), "meeting"))
        variables = {**rank_environment(count), **environment}
        workers = [stack.enter_context(Worker(variables, hears_terminal=False)) for _ in range(count)]
        workers[0].listener = listener
        for worker in workers:
            worker.call(take_signals)
        for worker in workers:
            stack.callback(worker.send_signal, signal.SIGKILL)  # All at once.
        with _passing_signals_to(workers[0]) as received:
            for rank, worker in enumerate(workers):
                rank_info = RankInfo(rank, count, rank, count, meeting_file)
                threading.Thread(target=call, args=(worker, rank_info), daemon=True).start()
            try:
                return _results(outcomes, count, ends_all)
            except WorkerError:
                if not received:
                    raise
    signal.raise_signal(received[-1])  # The first rank died of it, so it means what it would to one process.
    raise KeyboardInterrupt


def threads_per_rank(count: int) -> int:
    """The cores are shared out, unless the user has chosen."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(chosen) if chosen.isdigit() and int(chosen) else max(cores // count, 1)


def rank_environment(count: int) -> dict[str, str]:
    """Ranks meet through a file, and their own sockets listen on loopback only."""
    sockets = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    return sockets | {"OMP_NUM_THREADS": str(threads_per_rank(count))}


def _results(outcomes: "queue.SimpleQueue[_Outcome]", count: int, ends_all: Callable[[Any], bool]) -> dict[int, Any]:
    results: dict[int, Any] = {}
    while len(results) < count:
        rank, results[rank], error = outcomes.get()
        if error is not None:
            raise _first_cause({rank: error}, outcomes, count)
        if ends_all(results[rank]):
            break
    return results


def _first_cause(
    errors: dict[int, BaseException], outcomes: "queue.SimpleQueue[_Outcome]", count: int
) -> BaseException:
    """A refusal that every rank makes is shown as one process would show it."""
    with suppress(queue.Empty):
        while len(errors) < count:
            rank, _, later = outcomes.get(timeout=_GRACE_SECONDS)
            errors |= {rank: later} if later else {}
    rank = next((rank for rank, error in errors.items() if isinstance(error, WorkerError)), next(iter(errors)))
    error = errors[rank]
    is_everywhere = sum(str(each) == str(error) for each in errors.values()) == count
    if isinstance(error, MemfitError) and not isinstance(error, InputError) and not is_everywhere:
        error.args = (f"Rank {rank}: {error}",)
    return error


@contextmanager
def _passing_signals_to(worker: Worker) -> Iterator[list[int]]:
    """The first rank decides with the others where to stop. Only the main thread can take signals."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        worker.send_signal(number)

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.signal(n, pass_on) for n in numbers if is_main and signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
