"""The command that follows `--`, and the order to run it. Nothing here imports torch."""

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.messages import Sent
from memfit.core.plan import Plan
from memfit.core.secrets import HIDDEN, Secrets
from memfit.process.supervised import Stop

Target = Literal["file", "module", "code"]
Steps = int | Literal["all"] | None

_EXAMPLE = "as in: memfit estimate --device t4 -- python train.py"
_INTERPRETER = re.compile(r"python[\d.]*(\.exe)?", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TARGETS: dict[str, Target] = {"-m": "module", "-c": "code"}
TORCHRUN, ACCELERATE = "torch.distributed.run", "accelerate.commands.launch"
DEEPSPEED = "deepspeed.launcher.runner"
_LAUNCHERS = TORCHRUN, "torch.distributed.launch", ACCELERATE, DEEPSPEED
_ACCELERATE_TOOL = "accelerate.commands.accelerate_cli"
_MODULE_OF_PROGRAM = {"torchrun": TORCHRUN, "accelerate": _ACCELERATE_TOOL, "accelerate-launch": ACCELERATE}
_MODULE_OF_PROGRAM |= {"deepspeed": DEEPSPEED, "ds": DEEPSPEED}


@dataclass(frozen=True)
class Command:
    text: str
    """To be shown, so without its secrets."""
    kind: Target
    target: str
    arguments: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)
    interpreter: str = sys.executable
    interpreter_flags: tuple[str, ...] = ()
    may_use_own_interpreter: bool = False
    """The user said only `python`, so memfit's own will do if that one has no torch."""
    secrets: Secrets = field(default_factory=Secrets, compare=False)

    @classmethod
    def read(cls, command: str | Sequence[str | os.PathLike[str]]) -> "Command":
        words = _split(command)
        secrets = Secrets(tuple(words))
        try:
            return cls._of(words, secrets)
        except InputError as error:
            raise secrets.hide_in(error) from None

    @classmethod
    def _of(cls, words: list[str], secrets: Secrets) -> "Command":
        text = shlex.join(word.replace(HIDDEN, "%%%") for word in secrets.words).replace("%%%", HIDDEN)  # Unquoted.
        variables = _take_variables(words)
        if not words:
            raise InputError(f"No script follows `--`. Give one, {_EXAMPLE}")
        program = "python" if words[0].endswith(".py") else words.pop(0)
        if module := _MODULE_OF_PROGRAM.get(Path(program).name):
            program, words = _interpreter_of_launcher(program), ["-m", module, *words]
        elif not _INTERPRETER.fullmatch(Path(program).name):
            program, *words = *_console_script(program), *words
        interpreter = _find_interpreter(program)
        flags, kind, target = _read_target(words)
        is_bare = program in ("python", "python3")
        return cls(text, kind, target, tuple(words), variables, interpreter, flags, is_bare, secrets)

    @property
    def is_console_script(self) -> bool:
        return self.kind == "file" and not self.target.endswith(".py")

    @property
    def has_launcher(self) -> bool:
        """The target is then the launcher, and the script is among its arguments."""
        return self.kind == "module" and self.target in _LAUNCHERS

    def running(self, words: list[str], variables: dict[str, str]) -> "Command":
        """What its launcher gives to the interpreter."""
        _, kind, target = _read_target(words)
        started = replace(self, kind=kind, target=target, arguments=tuple(words), variables=self.variables | variables)
        if started.has_launcher:
            raise InputError("One launcher starts another. Give only the second.")
        return started


@dataclass(frozen=True)
class Order:
    """What a script's process is asked to do."""

    command: Command
    device: Device
    steps: Steps = None
    """None stops once the peak has settled."""
    grows: bool = False
    """The GPU grows in place of raising an OOM error, which finds all that the script needs."""
    errors_first: int = 0
    """With `grows`, the OOM errors that are raised all the same."""
    assumptions: tuple[str, ...] = ()
    seeks_job: bool = False
    """Stop as a Trainer begins to train, and answer with its FoundJob."""
    plan: Plan | None = None
    """Apply it to a Trainer as that begins to train."""
    cards: int | None = None
    """Those of all machines, if the user has said. Once a launcher has been read, those of the first."""
    processes: int = 1
    """How many its launcher would start, on all machines."""
    temporary_folders: tuple[str, ...] = ()
    """The caller's, to which the script may write. They are removed if the caller is killed."""
    timeout_seconds: float = math.inf
    follows_handover: bool = True
    """If it is a console script that only starts another script, run that one."""
    stop: Stop | None = None
    """An earlier process was told to stop. This one answers in its place, before the script's first line."""
    known_peak_bytes: int = 0
    """The allocated peak that the earlier process had reported."""
    rank: int = 0
    heard: Sent = field(default_factory=dict)
    """What the ranks that ran before it sent."""
    skew: float = 0.0
    """Of the routing to experts: at 1, every token chooses those of the first rank."""

    def visible_cards(self, machines: int = 1) -> int | None:
        """On one machine. None if nothing says."""
        shown = [name for name in self.command.variables.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        return min(filter(None, ((self.cards or 0) // machines, len(shown))), default=None)

    def assuming(self, *assumptions: str) -> "Order":
        return replace(self, assumptions=(*self.assumptions, *assumptions))

    def with_command(self, **changes: Any) -> "Order":
        return replace(self, command=replace(self.command, **changes))


@dataclass(frozen=True)
class RankResult:
    answer: Any
    others: dict[int, tuple[str, Order]] = field(default_factory=dict)
    """The ranks that may need more, each with why and with what would run it."""
    sent: Sent = field(default_factory=dict)


def starts_python(command: str | Sequence[str]) -> bool:
    """Whether a command that a program runs is the interpreter or a launcher, with no shell syntax around it."""
    if isinstance(command, str) and re.search(r"[|&;<>$`]", command):
        return False
    words = _split(command)
    _take_variables(words)
    name = Path(words[0]).name if words[1:] and words[1] not in ("-V", "--version") else ""
    return bool(_INTERPRETER.fullmatch(name)) or name in _MODULE_OF_PROGRAM


def _take_variables(words: list[str]) -> dict[str, str]:
    variables = {}
    if words[:1] == ["env"]:
        del words[0]
    while words and _ASSIGNMENT.match(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    return variables


def _split(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    words = [command] if isinstance(command, (str, os.PathLike)) else list(command)
    if len(words) != 1 or os.path.isfile(words[0]):  # noqa: PTH113 (Path raises on a long name)
        return [os.fspath(word) for word in words]
    try:
        return shlex.split(os.fspath(words[0]))
    except ValueError as error:
        raise InputError(f"The command cannot be read: {error}.") from None


def _interpreter_of_launcher(launcher: str) -> str:
    found = shutil.which(os.path.expanduser(launcher))  # noqa: PTH111 (Path drops a leading "./")
    if found is None and Path(launcher).name != launcher:
        raise InputError(f"There is no launcher {launcher!r}.")
    return (_interpreter_of(found) or ["python"])[0] if found else "python"


def _console_script(program: str) -> list[str]:
    """The command that runs it. One that is not on PATH may be in memfit's own environment."""
    path = os.path.expanduser(program)  # noqa: PTH111
    found = shutil.which(path) or shutil.which(path, path=Path(sys.executable).parent)
    if found is None and not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"There is no program {program!r}. Install it, or give a Python script, {_EXAMPLE}")
    if not (interpreter := _interpreter_of(found or path)):
        raise InputError(
            f"{program!r} is not a Python interpreter, nor a script for one. Give the command that it would start, "
            f"{_EXAMPLE}"
        )
    return [*interpreter, found or path]


def _interpreter_of(script: str) -> list[str]:
    """With its flags, from the script's first line. Empty if that is not for Python."""
    with Path(script).open("rb") as file:
        first, second = (os.fsdecode(file.readline(4096)) for _ in range(2))
    if second.startswith("'''exec'"):  # What pip and uv write for a path that is long, has spaces or may move.
        named, beside = shlex.split(second)[1], Path(script).resolve().with_name("python")
        return [named if shutil.which(named) else str(beside)]
    words = first[2:].split() if first.startswith("#!") else []
    while words and (Path(words[0]).name == "env" or words[0] == "-S"):
        del words[0]
    return words if words and _INTERPRETER.fullmatch(Path(words[0]).name) else []


def _find_interpreter(program: str) -> str:
    found = shutil.which(str(Path(program).expanduser()) if program.startswith("~") else program)
    if found is None and program not in ("python", "python3"):
        raise InputError(f"There is no interpreter {program!r}.")
    return found or sys.executable


def _read_target(words: list[str]) -> tuple[tuple[str, ...], Target, str]:
    """Takes the interpreter's own words off the list, and leaves the script's."""
    flags = []
    while words and words[0].startswith("-") and words[0][:2] not in _TARGETS and words[0] != "-":
        flags.append(words.pop(0))
        if flags[-1] in ("-W", "-X") and words:
            flags.append(words.pop(0))
    kind = _TARGETS.get(words[0][:2], "file") if words else "file"
    attached = words.pop(0)[2:] if kind != "file" else ""
    if not (attached or words) or (kind == "file" and words[0] == "-"):
        raise InputError(f"The command names no script. Give a file or `-m module`, {_EXAMPLE}")
    target = attached or words.pop(0)
    if kind == "module" and target.partition(".")[0] == "deepspeed" and target != DEEPSPEED:
        raise InputError(f"Of DeepSpeed's commands, memfit follows `deepspeed` and `python -m {DEEPSPEED}`.")
    if kind == "module" and target == _ACCELERATE_TOOL:
        if not words or words.pop(0) != "launch":
            raise InputError("Of accelerate's commands, only `accelerate launch` runs a script.")
        target = ACCELERATE
    elif kind == "file" and not os.path.exists(target):  # noqa: PTH110 (Path raises on a long name)
        raise InputError(f"There is no script {target!r} in {Path.cwd()}.")
    elif kind == "file" and target.endswith(".ipynb"):
        raise InputError("A notebook is not a script. Call `memfit.check(trainer)` in it, or export it as a .py file.")
    return tuple(flags), kind, target
