"""Let torchrun or `accelerate launch` read its own command, and stop it before it starts anything.

What comes back is the order for rank 0: its script, its arguments and its environment.
"""

import argparse
import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from memfit.core.errors import InputError, MemfitError, summarise
from memfit.core.units import parse_count
from memfit.integrations.imports import when_imported
from memfit.integrations.libraries.unsupported import REASONS
from memfit.integrations.script.command import ACCELERATE, TORCHRUN, count_cards
from memfit.integrations.script.launch import Order
from memfit.simulator.face.patching import answering, refusing, replace
from memfit.simulator.face.wearing import simulate_cuda

_PORT = 29500
_UNCOUNTED = 9973  # The cards that a launcher finds when nobody has said, so that its use of them shows.
_ON_THE_CPU = "The launcher is told to train on the CPU, and a script runs on a simulated GPU."
_NO_PYTHON = "--no-python starts a program that memfit cannot follow. Give the launcher the Python script itself."
_OTHER_LAUNCHERS = {
    "deepspeed_launcher": REASONS["deepspeed"],
    "tpu_launcher": "memfit cannot simulate a TPU. Launch it for GPUs.",
    "tpu_pod_launcher": "memfit cannot simulate a TPU. Launch it for GPUs.",
    "sagemaker_launcher": "memfit cannot follow a launch on SageMaker. Give a config for the local machine.",
}


def first_rank(order: Order) -> Order:
    """For `accelerate launch`, the process is of no use afterwards: the script must be the first to import it."""
    try:
        return _accelerate(order) if order.command.target == ACCELERATE else _torchrun(order)
    except MemfitError:
        raise
    except SystemExit:
        raise InputError("The launcher exited without starting a script.") from None
    except Exception as error:
        raise InputError(f"The launcher refuses its command. {summarise(error)}") from error


def _torchrun(order: Order) -> Order:
    launcher = importlib.import_module(order.command.target)
    complain, argparse.ArgumentParser.error = argparse.ArgumentParser.error, _complain  # type: ignore[assignment,method-assign]
    try:
        return _under_torchrun(order, launcher.parse_args(list(order.command.arguments)))
    finally:
        argparse.ArgumentParser.error = complain  # type: ignore[method-assign]


def _complain(_: Any, message: str) -> NoReturn:
    raise InputError(f"The launcher cannot read its command: {message}.")


def _accelerate(order: Order) -> Order:
    found: list[Order] = []
    argparse.ArgumentParser.error = _complain  # type: ignore[assignment,method-assign]
    cards = count_cards(order.cards, order.command.variables)
    with simulate_cuda(order.device, cards or _UNCOUNTED):
        launcher: Any = importlib.import_module(ACCELERATE)
        launcher.logger.disabled = cards is None  # It would print that count.
        catch_launchers(order, found.append)
        arguments = launcher.launch_command_parser().parse_args(list(order.command.arguments))
        arguments.debug = False  # It would print a refusal and exit.
        launcher.launch_command(arguments)
    return found[0]


def catch_launchers(order: Order, note: Callable[[Order], None]) -> None:
    """From now on they start nothing, and give `note` the order for rank 0."""
    before = dict(os.environ)

    def several(arguments: Any) -> None:
        if "ACCELERATE_USE_MEGATRON_LM" in os.environ:
            raise InputError("memfit cannot simulate Megatron-LM. Use --multi_gpu, or --use_fsdp --fsdp_version 2.")
        note(_under_torchrun(with_variables(order, before, os.environ), arguments))

    @when_imported(ACCELERATE)
    def catch_accelerate(launcher: Any) -> None:
        def alone(arguments: Any) -> None:
            if arguments.cpu or arguments.use_cpu or arguments.mpirun_hostfile:
                raise InputError(_ON_THE_CPU)
            variables = launcher.prepare_simple_launcher_cmd_env(arguments)[1]
            note(_running(with_variables(order, before, variables), arguments, {}))

        replace(launcher, simple_launcher=alone, check_cuda_p2p_ib_support=answering(True))
        replace(launcher, **{name: refusing(reason) for name, reason in _OTHER_LAUNCHERS.items()})
        helpers = importlib.import_module("accelerate.utils.launch")
        replace(helpers, is_port_in_use=answering(False), get_free_port=answering(_PORT))

    when_imported(TORCHRUN)(lambda launcher: replace(launcher, run=several))


def with_variables(order: Order, before: Mapping[str, str], after: Mapping[str, str]) -> Order:
    """With those that a launcher has set."""
    added = {name: value for name, value in after.items() if before.get(name) != value}
    added.pop("ACCELERATE_CPU_AFFINITY", None)  # It asks the driver where the card is.
    command = dataclasses.replace(order.command, variables=order.command.variables | added)
    return dataclasses.replace(order, command=command)


def _under_torchrun(order: Order, arguments: Any) -> Order:
    """The variables are those of torch/distributed/elastic/agent/server/local_elastic_agent.py, in torch 2.13."""
    fewest, _, most = str(arguments.nnodes).partition(":")
    machines = _count(fewest, "--nnodes")
    if order.cards and order.cards % machines:
        raise InputError(f"--devices counts the cards of all {machines} machines, and {order.cards} does not divide.")
    cards = count_cards(order.cards and order.cards // machines, order.command.variables)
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
    elastic = [f"Of --nnodes {arguments.nnodes}, the fewest machines are taken."] if most not in ("", fewest) else []
    order = dataclasses.replace(
        order, cards=cards or local, processes=machines * local, assumptions=(*order.assumptions, *elastic)
    )
    return _running(order, arguments, {name: str(value) for name, value in variables.items()})


def _processes_per_machine(asked: str, cards: int | None, machines: int) -> int:
    if asked in ("cpu", "xpu"):
        raise InputError(f"--nproc-per-node {asked} is not for GPUs. Give a number.")
    if asked in ("auto", "gpu", str(_UNCOUNTED), str(_UNCOUNTED // machines)):
        if cards is None:
            raise InputError("The launcher starts a process for each card. Say how many with --devices N, before `--`.")
        return cards
    if cards is not None and _count(asked, "--nproc-per-node") > cards:
        raise InputError(
            f"The launcher starts {asked} processes on each machine, and --devices or CUDA_VISIBLE_DEVICES leaves "
            f"cards for {cards}. Make them agree."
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
