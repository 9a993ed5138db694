"""Runs that are killed with SIGKILL and resumed, beside one that never stopped."""

import tempfile
from pathlib import Path

from training_kills import killed_runs_match

from benchmarks.running import Lines, Options, target


def run(options: Options) -> Lines:
    kills, while_saving = (1, 1) if options.quick else (20, 5)
    with tempfile.TemporaryDirectory() as folder:
        found = killed_runs_match(Path(folder), kills, while_saving)
    yield f"\n{found.while_saving} of {kills} kills left a checkpoint half written or half removed."
    yield target("Resumed runs with identical weights", found.matches, at_least=kills)
