"""Helpers for tests that run a script on the simulated card. Each run starts a process and imports torch anew."""

import contextlib
import io
import json
import os
import pkgutil
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from memfit.cli.main import main
from memfit.process.worker import NO_GPU, Worker

EXAMPLES = Path(__file__).parents[2] / "examples"
# The quickest script that gets a forecast: any optimizer makes PyTorch import Dynamo, which doubles the time.
FORWARD = """
    import json, os, subprocess, sys, torch
    model = torch.nn.Linear(8, 8).cuda()
    loss = model(torch.ones(2, 8, device="cuda")).sum()
"""


@dataclass
class Run:
    status: int
    output: str
    """All that the script printed, then memfit's error, if any."""
    result: dict | None

    @property
    def script(self):
        assert self.result, self.output
        return self.result["script"]

    def printed(self):
        """The last line of JSON that the script printed."""
        return json.loads([line for line in self.output.splitlines() if line.startswith('{"')][-1])


def run_command(folder, *command, flags="--device t4"):
    """`memfit estimate --json` runs in this process, and the script prints to its descriptor 2."""
    words = ["estimate", "--json", *flags.split(), "--", *map(str, command)]
    report, errors, stderr = io.StringIO(), io.StringIO(), os.dup(2)
    with tempfile.TemporaryFile("a+", errors="replace") as output, contextlib.chdir(folder):
        os.dup2(output.fileno(), 2)
        try:
            with contextlib.redirect_stdout(report), contextlib.redirect_stderr(errors):
                status = main(words)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        output.seek(0)
        result = json.loads(report.getvalue())["results"][0] if report.getvalue() else None
        return Run(status, output.read() + errors.getvalue(), result)


def write_script(folder, *parts):
    """Joins the parts into `train.py` in the folder."""
    (folder / "train.py").write_text("\n".join(textwrap.dedent(part).strip("\n") for part in parts) + "\n")


def run_script(folder, *parts, arguments=(), flags="--device t4"):
    write_script(folder, *parts)
    return run_command(folder, sys.executable, "train.py", *arguments, flags=flags)


def line_of(folder, text):
    """How a report names the one line of `train.py` that holds the text."""
    (number,) = (i for i, line in enumerate((folder / "train.py").read_text().splitlines(), 1) if text in line)
    return f"train.py:{number} "


def really(function, *arguments):
    """Call a test module's function in a fresh process: an earlier test may have put the simulator in this one."""
    file = Path(function.__code__.co_filename)
    with Worker(NO_GPU | {"PYTHONPATH": os.pathsep.join([str(file.parent), *sys.path])}) as worker:
        return worker.call(_call, f"{file.stem}:{function.__name__}", *arguments)


def _call(name, *arguments):
    """pytest imports test modules under names that another process could not."""
    return pkgutil.resolve_name(name)(*arguments)
