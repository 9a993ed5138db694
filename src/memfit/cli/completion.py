"""`memfit completion`. shtab writes the script from the commands' parsers, and the script never calls memfit."""

import argparse
import functools
from typing import Any, Literal

from memfit.cli.command import Argument, Command
from memfit.cli.output import DONE
from memfit.core.catalogue import devices
from memfit.core.options import one_of
from memfit.models.sources import presets

_SHELL = one_of(Literal["bash", "zsh", "fish"])
_SCRIPT_WORDS = 12  # shtab has no "any number of words" that leaves zsh still offering flags.
_REAL_DEVICES = "cpu", "cuda", "mps", "xpu", "xla"
_DEVICES_RUN_ON = dict.fromkeys(("measure", "train", "evaluate"), _REAL_DEVICES) | {"calibrate": _REAL_DEVICES[:2]}


def command(commands: list[Command]) -> Command:
    summary = "Print a script that makes a shell complete commands, flags, GPUs, presets and files."
    parser = Command("completion", functools.partial(_run, commands), summary)
    parser.describe("Example", "memfit completion bash > ~/.local/share/bash-completion/completions/memfit")
    parser.add("shell", _SHELL.metavar, "The shell to write the script for.")
    return parser


def _run(commands: list[Command], shell: str) -> int:
    import shtab  # Not at the top: no other command needs it.

    root = argparse.ArgumentParser("memfit")
    root.add_argument("--version", action="store_true", help="Show the version.")
    subparsers = root.add_subparsers()
    for command in commands:
        for argument in command.arguments:
            vars(argument.action).update(_offers(command.name, argument, shtab.FILE, shtab.DIRECTORY))
    for command in (each for each in commands if not each.takes_script):
        # A shell cannot see a `--` that is yet to come, so it offers the flags of both forms.
        for_script = [each for each in commands if each.name == command.name and each.takes_script]
        about: dict[str, Any] = {"help": command.summary, "description": command.summary, "add_help": False}
        parser = subparsers.add_parser(
            command.name, parents=[*for_script, command], conflict_handler="resolve", **about
        )
        for place in range(_SCRIPT_WORDS if for_script else 0):
            vars(parser.add_argument(f"word{place}", help="A script's command.")).update(complete=shtab.FILE)
    print(shtab.complete(root, _SHELL.read(shell)))
    return DONE


def _offers(command: str, argument: Argument, files: dict[str, Any], folders: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an action from which shtab takes its values."""
    action = argument.action
    if action.metavar == "MODEL":
        # shtab offers either choices or files. It tells bash that a function gives files by `_file` in its name.
        words, function = " ".join(presets()), "_memfit_presets_or_files"
        preamble = {
            "bash": f'{function}() {{ compgen -W "{words}" -- "$1"; compgen -f -- "$1"; }}',
            "zsh": f"{function}() {{ _alternative 'presets:preset:({words})' 'files:file:_files' }}",
        }
        both = {"bash": function, "zsh": function, "fish": f"{words} {files['fish']}", "preamble": preamble}
        return {"complete": both, "nargs": None}
    if action.metavar in ("FILE", "DIR") or action.dest == "tokenizer":
        return {"complete": files if action.metavar == "FILE" else folders}
    if action.dest == "device":
        return {"choices": _DEVICES_RUN_ON.get(command) or [*(device.name for device in devices()), "cpu"]}
    return {"choices": argument.choices or None}
