"""Run a page's blocks. This happens in one worker process for all pages, so that torch is imported once."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from docs.pages import ROOT, blocks_of, missing_line

from docs import stand_ins
from memfit.cli.main import main

_LEFT_TO_OTHERS = ("pip install ", "make ")


def first_failure(page, folder):
    """None if every block does what the page says. Later blocks may need what a failed one makes."""
    blocks = [block for block in blocks_of(page) if not block.is_left_out]
    stand_ins.fill(folder, "\n".join(block.code for block in blocks))
    names = {}
    with contextlib.chdir(folder):
        for block in blocks:
            if block.language == "diff":
                apply_diff(block.code, folder)
            if block.language not in ("sh", "python"):
                continue
            with _captured() as file:
                fault = _run_shell(block, folder) if block.language == "sh" else _run_python(block, names)
                sys.stdout.flush()
                file.seek(0)
                output = file.read().decode(errors="replace")
            if not fault and (line := missing_line(block.shown_output, output)):
                fault = f"the output lacks the line {line!r}"
            if fault:
                return f"{block.place}: {fault}\n{output}"
    return None


def _run_python(block, names):
    stand_ins.define(names, block.code)
    try:
        exec(compile(block.code, block.place, "exec"), names)
    except Exception:
        return traceback.format_exc()
    return None


def _run_shell(block, folder):
    commands = [command for command in block.commands if not command.startswith(_LEFT_TO_OTHERS)]
    has_own_source = (folder / "src").exists()
    if has_own_source or not all(re.fullmatch(r"memfit [^|&;<>$`*~]*", command) for command in commands):
        variables = os.environ | ({"PYTHONPATH": str(folder / "src")} if has_own_source else {})
        script = "\n".join(commands)
        statuses = [subprocess.run(["bash", "-ec", script], env=variables, stdin=subprocess.DEVNULL).returncode]
    else:
        statuses = [_run_memfit(shlex.split(command, comments=True)[1:]) for command in commands]
    expected = [0] * (len(statuses) - 1) + [block.status] * bool(statuses)
    return None if statuses == expected else f"the statuses are {statuses}, not {expected}"


def _run_memfit(words):
    try:
        return main(words)
    except SystemExit as exit:
        return exit.code


def apply_diff(diff, folder):
    if not (folder / "src").exists():
        for name in ("src", "tests"):
            shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True)
        shutil.copy(ROOT / "pyproject.toml", folder)
    for part in re.split(r"^\+\+\+ ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = part.splitlines(keepends=True)
        path = Path(folder, name.strip())
        text = path.read_text() if path.exists() else ""
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert not old or text.count(old) == 1, f"{name.strip()} holds this {text.count(old)} times: {old}"
        path.write_text(text.replace(old, new) if old else text + new)


@contextlib.contextmanager
def _captured():
    """By descriptor, to hear child processes too."""
    with tempfile.TemporaryFile() as file:
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
