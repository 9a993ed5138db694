"""Find the script that a launcher or a console script would start, and let it start nothing.

torchrun, `accelerate launch` and `deepspeed` read their own commands. What comes back is the order for rank 0: its
script, its arguments and its environment.
"""

import argparse
import builtins
import dataclasses
import importlib
import os
import subprocess
import types
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.patches import answering, around, refusing, replace, replacing, replacing_module
from memfit.core.units import parse_count
from memfit.scripts.command import ACCELERATE, DEEPSPEED, TORCHRUN, Command, Order, starts_python
from memfit.simulator.cuda_shim import simulate_cuda
from memfit.simulator.extensions.deepspeed import REFUSAL as NO_DEEPSPEED
from memfit.simulator.imports import when_imported

_PORT = 29500
_UNCOUNTED = 9973  # The GPUs that a launcher finds when nobody has said, so that its use of them shows.
_ON_THE_CPU = "The launcher is told to train on the CPU, and a script runs on a simulated GPU."
_NO_PYTHON = "--no-python starts a program that memfit cannot follow. Give the launcher the Python script itself."
_OTHER_LAUNCHERS = {
    "tpu_launcher": "memfit cannot simulate a TPU. Launch it for GPUs.",
    "tpu_pod_launcher": "memfit cannot simulate a TPU. Launch it for GPUs.",
    "sagemaker_launcher": "memfit cannot follow a launch on SageMaker. Give a config for the local machine.",
}


def first_rank(order: Order) -> Order:
    """For `accelerate launch`, the process is of no use afterwards: the script must be the first to import it."""
    try:
        with replacing(argparse.ArgumentParser, error=_complain):
            if order.command.target == ACCELERATE:
                return _accelerate(order)
            if order.command.target == DEEPSPEED:
                return _deepspeed(order)
            launcher = importlib.import_module(order.command.target)
            return _under_torchrun(order, launcher.parse_args(list(order.command.arguments)))
    except MemfitError:
        raise
    except SystemExit:
        raise InputError("The launcher exited without starting a script.") from None
    except Exception as error:
        raise InputError(f"The launcher refuses its command. {summarise(error)}") from error


def _complain(_: Any, message: str) -> NoReturn:
    raise InputError(f"The launcher cannot read its command: {message}.")


def _accelerate(order: Order) -> Order:
    found: list[Order] = []
    cards = order.visible_cards()
    with simulate_cuda(order.device, cards or _UNCOUNTED):
        launcher: Any = importlib.import_module(ACCELERATE)
        launcher.logger.disabled = cards is None  # It would print that count.
        _catch_launchers(order, found.append)
        arguments = launcher.launch_command_parser().parse_args(list(order.command.arguments))
        arguments.debug = False  # It would print a refusal and exit.
        launcher.launch_command(arguments)
    return found[0]


def _catch_launchers(order: Order, note: Callable[[Order], None]) -> None:
    """From now on they start nothing, and give `note` the order for rank 0."""
    before = dict(os.environ)

    def several(arguments: Any) -> None:
        if "ACCELERATE_USE_MEGATRON_LM" in os.environ:
            raise InputError("memfit cannot simulate Megatron-LM. Use --multi_gpu, or --use_fsdp --fsdp_version 2.")
        note(_under_torchrun(_with_variables(order, before, os.environ), arguments))

    @when_imported(ACCELERATE)
    def catch_accelerate(launcher: Any) -> None:
        def alone(arguments: Any) -> None:
            if arguments.cpu or arguments.use_cpu or arguments.mpirun_hostfile:
                raise InputError(_ON_THE_CPU)
            variables = launcher.prepare_simple_launcher_cmd_env(arguments)[1]
            note(_running(_with_variables(order, before, variables), arguments, {}))

        @around(launcher, "deepspeed_launcher")
        def through_torchrun(original: Any, arguments: Any) -> None:
            """The other ways to reach several machines start the same ranks. It imports DeepSpeed for one name."""
            arguments.deepspeed_multinode_launcher = "standard"
            with replacing_module(DEEPSPEED, types.SimpleNamespace(DEEPSPEED_ENVIRONMENT_NAME="")):
                original(arguments)

        replace(launcher, simple_launcher=alone, check_cuda_p2p_ib_support=answering(True))
        replace(launcher, **{name: refusing(reason) for name, reason in _OTHER_LAUNCHERS.items()})
        helpers = importlib.import_module("accelerate.utils.launch")
        replace(helpers, is_port_in_use=answering(False), get_free_port=answering(_PORT))

    when_imported(TORCHRUN)(lambda launcher: replace(launcher, run=several))


def _with_variables(order: Order, before: Mapping[str, str], after: Mapping[str, str]) -> Order:
    """With those that a launcher has set."""
    added = {name: value for name, value in after.items() if before.get(name) != value}
    added.pop("ACCELERATE_CPU_AFFINITY", None)  # It asks the driver where the GPU is.
    return order.with_command(variables=order.command.variables | added)


def _under_torchrun(order: Order, arguments: Any) -> Order:
    """The variables are those of torch/distributed/elastic/agent/server/local_elastic_agent.py, in torch 2.13."""
    fewest, _, most = str(arguments.nnodes).partition(":")
    machines = _count(fewest, "--nnodes")
    cards = _cards_per_machine(order, machines)
    local = _processes_per_machine(str(arguments.nproc_per_node), cards, machines)
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), machines * local),
        "LOCAL_WORLD_SIZE": local,
        "GROUP_WORLD_SIZE": machines,
        "ROLE_NAME": arguments.role,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": arguments.master_port or _PORT,
        "TORCHELASTIC_MAX_RESTARTS": arguments.max_restarts,
        "TORCHELASTIC_RUN_ID": arguments.rdzv_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if not getattr(arguments, "use_env", True):
        arguments.training_script_args.insert(0, "--local-rank=0")
    if most not in ("", fewest):
        order = order.assuming(f"Of --nnodes {arguments.nnodes}, the fewest machines are taken.")
    order = dataclasses.replace(order, cards=cards or local, processes=machines * local)
    return _running(order, arguments, {name: str(value) for name, value in variables.items()})


def _deepspeed(order: Order) -> Order:
    """As `main` in deepspeed/launcher/runner.py and launch.py, 0.20.4, which would also call ssh."""
    runner = _deepspeed_runner()
    arguments = runner.parse_args(list(order.command.arguments))
    if arguments.autotuning:
        raise InputError("memfit cannot simulate DeepSpeed's autotuner. Leave out --autotuning.")
    has_count, has_filter = max(arguments.num_nodes, arguments.num_gpus) >= 0, arguments.include or arguments.exclude
    if has_count and has_filter:
        raise InputError("deepspeed takes either --num_nodes and --num_gpus, or --include or --exclude.")
    if has_filter or arguments.num_gpus > 0:  # It then ignores the variable.
        order = order.with_command(variables=order.command.variables | {"CUDA_VISIBLE_DEVICES": ""})
    hosts = _hosts(runner, arguments.hostfile)
    if not hosts and arguments.hostfile != runner.DLTS_HOSTFILE and arguments.num_nodes < 1:
        raise InputError(f"There is no hostfile {arguments.hostfile!r} in {Path.cwd()}. Give it, or --num_nodes.")
    if not hosts:  # The job may be meant for other machines than this one.
        names = [each.partition(":")[0] for each in arguments.include.split("@") if each]
        names = names or ["localhost", *map(str, range(1, arguments.num_nodes))]
        cards = None if ":" in arguments.include else _cards_per_machine(order, len(set(names)))
        hosts = dict.fromkeys(names, cards or _UNCOUNTED)
    elif arguments.num_nodes > len(hosts):
        raise InputError(f"--num_nodes is {arguments.num_nodes}, and {arguments.hostfile} lists only {len(hosts)}.")
    slots = runner.parse_inclusion_exclusion(hosts, arguments.include, arguments.exclude)
    counts = [arguments.num_gpus if arguments.num_gpus > 0 else len(each) for each in slots.values()]
    counts = counts[: arguments.num_nodes] if arguments.num_nodes > 0 else counts
    if len(set(counts)) != 1:
        given = ", ".join(f"{count} on {host}" for host, count in zip(slots, counts, strict=False))
        raise InputError(f"memfit needs the same number of GPUs on every machine, and deepspeed is given {given}.")
    asked = "auto" if counts[0] > _UNCOUNTED // 2 else str(counts[0])
    local = _processes_per_machine(asked, _cards_per_machine(order, len(counts)), len(counts))
    variables = {
        **(_deepspeed_exports(runner) if len(counts) > 1 else {}),
        **dict.fromkeys(("RANK", "LOCAL_RANK", "CROSS_RANK"), 0),
        "WORLD_SIZE": local * len(counts),
        "LOCAL_SIZE": local,
        "CROSS_SIZE": len(counts),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": arguments.master_port if isinstance(arguments.master_port, int) else _PORT,
    }
    arguments.training_script = arguments.user_script
    arguments.training_script_args = ["--local_rank=0"] * (not arguments.no_local_rank) + arguments.user_args
    order = dataclasses.replace(order, cards=local, processes=local * len(counts))
    return _running(order, arguments, {name: str(value) for name, value in variables.items()})


def _hosts(runner: Any, file: str) -> dict[str, int] | None:
    try:
        return runner.fetch_hostfile(file)
    except ValueError as error:
        found = ascii(str(error))  # It shows a byte order mark, which DeepSpeed does not skip.
        raise InputError(f"deepspeed cannot read {file}: {found}. Each line is like `node1 slots=8`.") from None


def _deepspeed_runner() -> Any:
    """Without the rest of its package, which takes seconds to import and must not be imported before the shim."""
    from unittest.mock import MagicMock

    def import_others(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
        return MagicMock() if level or name.startswith("deepspeed") else __import__(name, scope, None, names)

    package = PathFinder.find_spec("deepspeed")
    if package is None or package.origin is None:
        raise InputError(NO_DEEPSPEED)
    runner = types.ModuleType(DEEPSPEED)
    vars(runner)["__builtins__"] = vars(builtins) | {"__import__": import_others}
    exec(Path(package.origin).with_name("launcher").joinpath("runner.py").read_bytes(), vars(runner))
    return runner


def _deepspeed_exports(runner: Any) -> dict[str, str]:
    """.deepspeed_env, where people set the allocator's options for every machine."""
    files = (Path(folder, runner.DEEPSPEED_ENVIRONMENT_NAME) for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS)
    lines = (line for file in files if file.is_file() for line in file.read_text().splitlines())
    return dict(line.strip().split("=", 1) for line in lines if "=" in line)


def _cards_per_machine(order: Order, machines: int) -> int | None:
    if order.cards and order.cards % machines:
        raise InputError(f"--devices counts the GPUs of all {machines} machines, and {order.cards} does not divide.")
    return order.visible_cards(machines)


def _processes_per_machine(asked: str, cards: int | None, machines: int) -> int:
    if asked in ("cpu", "xpu"):
        raise InputError(f"--nproc-per-node {asked} is not for GPUs. Give a number.")
    if asked in ("auto", "gpu", str(_UNCOUNTED), str(_UNCOUNTED // machines)):
        if cards is None:
            raise InputError("The launcher starts a process for each GPU. Say how many with --devices N, before `--`.")
        return cards
    if cards is not None and _count(asked, "--nproc-per-node") > cards:
        raise InputError(
            f"The launcher starts {asked} processes on each machine, and --devices or CUDA_VISIBLE_DEVICES leaves "
            f"GPUs for {cards}. Make them agree."
        )
    return _count(asked, "--nproc-per-node")


def _count(text: str, flag: str) -> int:
    try:
        return parse_count(text)
    except InputError as error:
        raise InputError(f"The launcher's {flag}: {error}") from None


def _running(order: Order, arguments: Any, variables: dict[str, str]) -> Order:
    if arguments.no_python:
        raise InputError(_NO_PYTHON)
    words = [*["-m"] * bool(arguments.module), arguments.training_script, *arguments.training_script_args]
    return dataclasses.replace(order, command=order.command.running(words, variables))


class Handover:
    """Follows a console script that only starts another script, as `trl sft` and `tune run` do.

    What it would start is noted and skipped. If it then ends without having used the GPU, that is run instead.
    """

    def __init__(self, order: Order, has_used_card: Callable[[], bool]) -> None:
        self._order = dataclasses.replace(order, follows_handover=False)
        self._has_used_card = has_used_card
        self._found: list[Order] = []

    def install(self, end: Callable[[], NoReturn]) -> None:
        self._variables, self._folder = dict(os.environ), Path.cwd()
        _catch_launchers(self._order, self._found.append)

        @around(subprocess.Popen, "__init__")
        def start(original: Any, process: Any, args: Any, *options: Any, **named: Any) -> None:
            if named.get("cwd") is None and self._note(args, named.get("env")):
                args, named = ["true"], named | {"executable": None}
            original(process, args, *options, **named)

        @around(os, "system")
        def start_shell(original: Any, command: Any) -> int:
            return 0 if self._note(command, None) else original(command)

        @around(os, "execv", "execve")  # The other forms call these.
        def become(original: Any, path: Any, argv: Any, *variables: Any) -> None:
            if self._note([path, *argv[1:]], *variables or [None]):
                end()
            original(path, argv, *variables)

    def next_order(self, failed: bool) -> Order | None:
        if not self._found:
            return None
        if failed or self._has_used_card():  # It needed what was skipped, so it runs again, as any script does.
            return self._order
        targets = [order.command.target for order in self._found]
        if len(targets) > 1:
            raise InputError(f"The command starts several scripts: {', '.join(targets)}. Give one of them after `--`.")
        name = Path(targets[0]).name
        return self._found[0].assuming(f"The command hands its work to {name}, so that is what memfit ran.")

    def _note(self, words: Any, variables: Mapping[str, str] | None) -> bool:
        words = os.fsdecode(words) if isinstance(words, (str, bytes, os.PathLike)) else list(map(os.fsdecode, words))
        if self._has_used_card() or Path.cwd() != self._folder or not starts_python(words):
            return False
        started, first = Command.read(words), self._order.command
        if started.kind == "code" or started.target == "pip":
            return False
        command = dataclasses.replace(
            started, text=first.text, secrets=first.secrets, variables=first.variables | started.variables
        )
        order = dataclasses.replace(self._order, command=command)
        self._found.append(_with_variables(order, self._variables, os.environ if variables is None else variables))
        return True
