"""Follow a console script that only starts another script, as `trl sft` and `tune run` do.

What it would start is noted and skipped. If the console script then ends without using the card, that is run instead.
"""

import dataclasses
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from memfit.core.errors import InputError
from memfit.integrations.script.command import Command, starts_python
from memfit.integrations.script.launch import Order
from memfit.integrations.script.launchers import catch_launchers, with_variables
from memfit.simulator.face.patching import around


class Handover:
    def __init__(self, order: Order, has_used_card: Callable[[], bool]) -> None:
        self._order = dataclasses.replace(order, follows_handover=False)
        self._has_used_card = has_used_card
        self._found: list[Order] = []

    def install(self, end: Callable[[], NoReturn]) -> None:
        self._variables, self._folder = dict(os.environ), Path.cwd()
        catch_launchers(self._order, self._found.append)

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
        (order,) = self._found
        note = f"The command hands its work to {Path(targets[0]).name}, so that is what memfit ran."
        return dataclasses.replace(order, assumptions=(*order.assumptions, note))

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
        self._found.append(with_variables(order, self._variables, os.environ if variables is None else variables))
        return True
