"""Pick the command, and handle every error in one place."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import tyro

import memfit
from memfit.cli import mistakes, output
from memfit.cli.commands import COMMANDS, FOR_SCRIPTS
from memfit.cli.help import command_view, commands_view
from memfit.core.errors import DoesNotFitError, InputError, MemfitError, suggest, summarise

_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)
_HELP = {"-h", "--help"}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's name may not suit the terminal's encoding.
    try:
        return _run_or_complain(list(sys.argv[1:] if argv is None else argv))
    except (BrokenPipeError, SystemExit) as error:
        # On a closed pipe rich exits with 1, which would read as "nothing fits".
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            raise
        for descriptor in (1, output.STDERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)  # Or Python complains again as it exits.
        return output.FAILED


def _run_or_complain(words: list[str]) -> int:
    script = None
    if words and words[0] in FOR_SCRIPTS and "--" in words:  # What follows is the script's, even --debug and --help.
        words, script = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        status = _run([word for word in words if word != "--debug"], script)
        print(end="", flush=True)  # A closed pipe must show here, and not as Python exits.
        return status
    except KeyboardInterrupt:
        output.complain("Interrupted.")
        return output.INTERRUPTED
    except BrokenPipeError:
        raise
    except Exception as error:
        if "--debug" in words:
            traceback.print_exc()
        known = isinstance(error, MemfitError)
        output.complain(str(error) if known else f"memfit failed unexpectedly. {summarise(error)} --debug shows where.")
        return output.exit_status([error.forecast]) if isinstance(error, DoesNotFitError) else output.FAILED


def _run(words: list[str], script: list[str] | None) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    name, *arguments = words or ["--help"]
    if name in _HELP or name == "help":
        output.show(commands_view())
        return output.DONE
    if name == "--version":
        print(f"memfit {memfit.__version__}")
        return output.DONE
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    command = COMMANDS[name] if script is None else FOR_SCRIPTS[name]
    if _HELP.intersection(arguments):
        output.show(command_view(name, command))
        return output.DONE
    if script is not None:
        mistakes.check_no_model(name, arguments)
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's Ctrl-C.
        try:
            return _parse(name, command, arguments).run(script)
        finally:
            signal.signal(signal.SIGTERM, before)
    if name in FOR_SCRIPTS:
        mistakes.check_no_script(name, arguments)
    return _parse(name, command, arguments).run()


def _parse(name: str, command: Any, arguments: list[str]) -> Any:
    mistakes.check_flags(name, command, arguments)
    try:
        return tyro.cli(command, args=arguments, config=_STYLE, add_help=False, console_outputs=False)
    except SystemExit:
        raise InputError(mistakes.why_refused(name, command, arguments)) from None
