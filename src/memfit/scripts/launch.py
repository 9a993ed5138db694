"""Run a script in a supervised worker, and bring its forecast back. Nothing here imports torch."""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from memfit.core.allocator_settings import SETTINGS_VARIABLES
from memfit.core.errors import InputError, MemfitError, SimulationError, WorkerError
from memfit.core.forecast import Forecast
from memfit.core.patches import refusing
from memfit.core.storing import cache_folder
from memfit.estimation.forecast import with_findings
from memfit.estimation.roles import worst_of
from memfit.estimation.routing import with_imbalance
from memfit.process.supervised import STOPS, Stop, Stream, SupervisedWorker, WorkerStuck
from memfit.process.worker import NO_GPU, UnsuitableInterpreter, importing
from memfit.scripts.command import Order, RankResult

_OLDEST_TORCH = "2.11"
_HIDDEN = subprocess.DEVNULL
_NO_TIME = "The time ran out. A longer --timeout would settle it."
_STUCK = (
    "The script was stuck in compiled code that held Python's interpreter lock, and had to be killed. All that is "
    "known is its allocated peak up to its last optimizer step, which the report shows as one tensor."
)
_VARIABLES = {
    "PYTORCH_JIT": "0",  # TorchScript cannot compile the functions that the CUDA shim replaces.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # One thread makes the order of allocations repeatable.
    "USE_HUB_KERNELS": "0",
    "HF_HUB_DISABLE_XET": "1",  # It downloads in Rust, which the file guard cannot send to scratch.
    "PYTHONDONTWRITEBYTECODE": "1",
    **NO_GPU,
}


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with what was known by then."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast


def run_script(order: Order, stdout: Stream = None, stderr: Stream = None) -> Any:
    """Its Forecast, or the job that was sought. Its output goes where this process's does, unless files are given."""
    deadline = time.monotonic() + order.timeout_seconds
    answer = _run_ranks(order, deadline, stdout, stderr)
    if not isinstance(answer, Forecast):
        return answer
    try:
        skewed = dataclasses.replace(order, skew=1.0, grows=True)
        return with_imbalance(answer, lambda: _run_ranks(skewed, deadline, alone=not answer.worst_rank))
    except KeyboardInterrupt:
        raise Interrupted(with_imbalance(answer, refusing("It was interrupted."))) from None


def _run_ranks(
    order: Order, deadline: float, stdout: Stream = _HIDDEN, stderr: Stream = _HIDDEN, alone: bool = False
) -> Any:
    """The first, and then those that it names. Only the first is heard."""
    with _scratch() as scratch:
        first = _run_whole(order, scratch, deadline, stdout, stderr)
        if alone or not first.others:
            return first.answer
        roles, sent = {rank: role for rank, (role, _) in first.others.items()}, [first.sent]
        forecasts, failures = {0: first.answer}, dict.fromkeys(roles, "It was interrupted.")
        for rank, (_, other) in sorted(first.others.items()):
            try:  # It hears the nearest rank before it.
                result = _run_other(dataclasses.replace(other, heard=dict(ChainMap(*sent[::-1]))), scratch, deadline)
            except MemfitError as error:
                failures[rank] = str(error)
            except KeyboardInterrupt:
                raise Interrupted(worst_of(forecasts, roles, failures)) from None
            else:
                forecasts[rank] = result.answer
                sent.append(result.sent)
                del failures[rank]
    forecasts[0] = _first_again(dataclasses.replace(order, heard=dict(ChainMap(*sent[1:]))), forecasts, deadline)
    forecast = worst_of(forecasts, roles, failures)
    assert forecast.script is not None
    script = dataclasses.replace(forecast.script, withheld=first.answer.script.withheld)
    return dataclasses.replace(forecast, script=script)


def _first_again(order: Order, forecasts: dict[int, Forecast], deadline: float) -> Forecast:
    """Only the other ranks' runs show what they send to the first, and what they put on its GPU."""
    first, crowded = forecasts[0], max(forecasts.values(), key=lambda each: each.device.context_bytes)
    is_crowded = crowded is not first and first.peak_reserved_bytes > crowded.peak_reserved_bytes
    has_guessed = any(each.code in ("unknown-message", "guessed-size") for each in first.findings)
    if is_crowded:
        device = dataclasses.replace(order.device, context_bytes=crowded.device.context_bytes)
        order = dataclasses.replace(order, device=device)
    elif not (has_guessed and order.heard):
        return first
    again = _run_ranks(order, deadline, alone=True)
    return with_findings(again, [each for each in crowded.findings if is_crowded and each.code == "shared-gpu"])


def _run_other(order: Order, first_scratch: str, deadline: float) -> RankResult:
    """It sees the first rank's files only if it fails without them, or it might resume from a checkpoint among them."""
    if time.monotonic() >= deadline:
        raise SimulationError(_NO_TIME)
    try:
        with _scratch() as scratch:
            result = _run_whole(order, scratch, deadline)
    except MemfitError:
        result = _run_whole(order, first_scratch, deadline)
    if result.answer.script.ending == "timeout" and not result.answer.out_of_memory:
        raise SimulationError(_NO_TIME)
    return result


def _run_whole(
    order: Order, scratch: str, deadline: float, stdout: Stream = _HIDDEN, stderr: Stream = _HIDDEN
) -> RankResult:
    result = _run(order, scratch, deadline, stdout, stderr)
    answer = result.answer
    if isinstance(answer, Forecast) and answer.script and (errors := answer.script.rerun_after_errors) is not None:
        again = dataclasses.replace(order, grows=True, errors_first=errors)
        try:
            with _scratch() as another:
                whole = _run(again, another, deadline, _HIDDEN, _HIDDEN)
        except MemfitError:  # The first run has the verdict; this one only completes its figures.
            return result
        except KeyboardInterrupt:
            raise Interrupted(answer) from None
        return whole if whole.answer.out_of_memory and whole.answer.script.ending not in STOPS else result
    return result


@contextmanager
def _scratch() -> Iterator[str]:
    scratch = tempfile.mkdtemp(prefix="memfit-")
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # TemporaryDirectory may chmod the real files that its links name.


def _run(order: Order, scratch: str, deadline: float, stdout: Stream, stderr: Stream) -> RankResult:
    answer, stop = _ask(order, scratch, deadline, stdout, stderr)
    while isinstance(answer, Order):  # A launcher, say, has said what it would start.
        answer, stop = _ask(dataclasses.replace(answer, stop=stop), scratch, deadline, stdout, stderr)
    result = answer if isinstance(answer, RankResult) else RankResult(answer)
    answer = order.command.secrets.hide_in(result.answer)
    if isinstance(answer, Forecast) and answer.script and answer.script.ending == "interrupted":
        raise Interrupted(answer)
    if stop == "interrupted":  # The script may have ended early on the signal, so a "fits" would prove nothing.
        raise Interrupted(answer) if isinstance(answer, Forecast) and not answer.is_worth_trying else KeyboardInterrupt
    if isinstance(answer, MemfitError):
        raise answer
    return dataclasses.replace(result, answer=answer)


def _ask(order: Order, scratch: str, deadline: float, stdout: Stream, stderr: Stream) -> tuple[Any, Stop | None]:
    """One process's result, its error or the order for another, and why it was told to stop."""
    command, peaks_bytes = order.command, [0]
    if order.seeks_job and (command.has_launcher or order.processes > 1):
        raise InputError(
            "memfit plan does not read a script under a launcher. Give the model and its job as flags: "
            "memfit plan MODEL --devices N --seq N --global-batch N. `memfit estimate` takes the command as it is."
        )
    Path(scratch, "tmp").mkdir(exist_ok=True)
    planned = dict.fromkeys(SETTINGS_VARIABLES, order.plan.recipe.alloc_conf) if order.plan else {}
    variables = {**os.environ, **command.variables, **planned, **_VARIABLES, "TMPDIR": str(Path(scratch, "tmp"))}
    variables["MEMFIT_CACHE"] = str(cache_folder())  # The command may have another HOME.
    caches, temporary = _download_caches(variables), [scratch, *order.temporary_folders]
    interpreter = command.interpreter, *command.interpreter_flags
    with SupervisedWorker(interpreter, variables, list(caches.values()), temporary, stdout, stderr) as worker:
        worker.listener = SimpleNamespace(note_peak=peaks_bytes.append)
        answer: Any
        try:
            answer = worker.call_until(0 if order.stop else deadline, _run_in_worker, order, scratch, caches)
        except UnsuitableInterpreter as problem:
            if not command.may_use_own_interpreter or command.interpreter == sys.executable:
                raise InputError(f"{problem}. Give the interpreter of the environment that you train in.") from None
            answer = order.with_command(interpreter=sys.executable)
            answer = answer.assuming(f"{problem}, so the script runs on memfit's own interpreter.")
        except OSError as error:
            answer = InputError(f"{command.interpreter} cannot be started: {error.strerror}.")
        except MemfitError as error:
            answer = error
    if isinstance(answer, WorkerError) and worker.stop and not order.stop:  # A new process answers in its place.
        order = order.assuming(_STUCK) if isinstance(answer, WorkerStuck) else order
        answer = dataclasses.replace(order, known_peak_bytes=max(peaks_bytes))
    return answer, order.stop or worker.stop


def _download_caches(variables: Mapping[str, str]) -> dict[str, str]:
    """The only real folders to which a script may write. Not their parents, since people keep their runs there."""

    def named(name: str, default: Path) -> Path:
        return Path(variables.get(name) or default).expanduser()

    root = named("XDG_CACHE_HOME", named("HOME", Path("~")) / ".cache")
    home = named("HF_HOME", root / "huggingface")
    folders = {
        "hub": named("HF_HUB_CACHE", named("HUGGINGFACE_HUB_CACHE", home / "hub")),
        "datasets": named("HF_DATASETS_CACHE", home / "datasets"),
        "modules": named("HF_MODULES_CACHE", home / "modules"),
        "torch": named("TORCH_HOME", root / "torch") / "hub",
        "compiled": cache_folder() / "compiled",
    }
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    caches = {}
    for name, folder in folders.items():
        with suppress(OSError):  # With no folder above it, what is downloaded goes to scratch.
            folder.mkdir(exist_ok=True)
            if not Path.cwd().is_relative_to(folder.resolve()):
                caches[name] = str(folder.resolve())
    return caches


def _run_in_worker(order: Order, scratch: str, caches: dict[str, str]) -> NoReturn:
    with importing():
        import torch

        if torch.__version__ < _OLDEST_TORCH:  # Checked first, since importing the simulator would fail.
            raise InputError(
                f"{sys.executable} has torch {torch.__version__}, and memfit needs {_OLDEST_TORCH} or later. "
                "Run there: pip install --upgrade torch"
            )
        from memfit.scripts.runner import run
    run(order, Path(scratch), caches)
