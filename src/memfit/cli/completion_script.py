"""Describe the commands to shtab, which writes each shell's completion. The script never calls memfit."""

import argparse
from collections.abc import Sequence
from typing import Any

import shtab

from memfit.cli.arguments import COMMON, Argument, arguments_of, paragraphs_of
from memfit.cli.commands import COMMANDS, FOR_SCRIPTS
from memfit.core.catalogue import devices
from memfit.models.sources import presets

_SCRIPT_WORDS = 12  # shtab has no "any number of words" that leaves zsh still offering flags.
_REAL_DEVICES = "cpu", "cuda", "mps", "xpu", "xla"
_DEVICES_RUN_ON = dict.fromkeys(("measure", "train", "evaluate"), _REAL_DEVICES) | {"calibrate": _REAL_DEVICES[:2]}


def completion_script(shell: str) -> str:
    parser = argparse.ArgumentParser(prog="memfit", add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="List the commands.")
    parser.add_argument("--version", action="store_true", help="Show the version.")
    subparsers = parser.add_subparsers()
    for name, command in COMMANDS.items():
        summary = paragraphs_of(command)[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary, add_help=False)
        for_scripts = arguments_of(FOR_SCRIPTS[name]) if name in FOR_SCRIPTS else []
        arguments = {argument.name: argument for argument in (*for_scripts, *arguments_of(command), *COMMON)}
        for argument in arguments.values():
            _add(subparser, name, argument)
        for place in range(_SCRIPT_WORDS if for_scripts else 0):
            vars(subparser.add_argument(f"word{place}", help="A script's command.")).update(complete=shtab.FILE)
    return shtab.complete(parser, shell)


def _add(parser: argparse.ArgumentParser, command: str, argument: Argument) -> None:
    help = argument.help.replace("%", "%%")
    if not argument.metavar:
        parser.add_argument(*argument.spellings, action="store_true", help=help)
        return
    kind = "append" if argument.is_repeatable else "store"
    action = parser.add_argument(*argument.spellings or ["value"], action=kind, help=help)
    if argument.metavar == "MODEL":
        vars(action).update(complete=_names_or_files(list(presets())))
    elif argument.metavar in ("FILE", "DIR") or argument.name == "--tokenizer":
        vars(action).update(complete=shtab.FILE if argument.metavar == "FILE" else shtab.DIRECTORY)
    elif argument.name == "--device":
        action.choices = _DEVICES_RUN_ON.get(command) or [*(device.name for device in devices()), "cpu"]
    else:
        action.choices = argument.choices or None


def _names_or_files(names: Sequence[str]) -> dict[str, Any]:
    """shtab offers either choices or files. It tells bash that a function gives files by `_file` in its name."""
    words, function = " ".join(names), "_memfit_presets_or_files"
    return {
        **dict.fromkeys(("bash", "zsh"), function),
        "fish": f"{words} {shtab.FILE['fish']}",
        "preamble": {
            "bash": f'{function}() {{ compgen -W "{words}" -- "$1"; compgen -f -- "$1"; }}',
            "zsh": f"{function}() {{ _alternative 'presets:preset:({words})' 'files:file:_files' }}",
        },
    }
