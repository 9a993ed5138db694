"""Helpers for tests that run a script on the simulated card. Each run starts a process and imports torch anew."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from memfit.process.worker import NO_GPU, Worker

EXAMPLES = Path(__file__).parents[2] / "examples"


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
    words = [sys.executable, "-m", "memfit", "estimate", "--json", *flags.split(), "--", *map(str, command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    return Run(done.returncode, done.stderr, json.loads(done.stdout)["results"][0] if done.stdout else None)


def run_script(folder, *parts, arguments=(), flags="--device t4"):
    """Joins the parts into `train.py` in the folder, and runs that there."""
    (folder / "train.py").write_text("\n".join(textwrap.dedent(part).strip("\n") for part in parts) + "\n")
    return run_command(folder, sys.executable, "train.py", *arguments, flags=flags)


def line_of(folder, text):
    """How a report names the one line of `train.py` that holds the text."""
    (number,) = (i for i, line in enumerate((folder / "train.py").read_text().splitlines(), 1) if text in line)
    return f"train.py:{number} "


def really(function, *arguments):
    """Call a test module's function in a fresh process: an earlier test may have put the simulator in this one."""
    file = Path(function.__code__.co_filename)
    with Worker(NO_GPU | {"PYTHONPATH": os.pathsep.join([str(file.parent), *sys.path])}) as worker:
        return worker.call(f"{file.stem}:{function.__name__}", *arguments)
