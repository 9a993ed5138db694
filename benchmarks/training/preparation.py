"""The time and memory to prepare a text, and one ten times larger. Linux only."""

import tempfile
from pathlib import Path

from training_peer import write_model_and_lines
from training_preparation import FACTOR, growth_of_preparation

from benchmarks.running import Lines, Options, target


def run(options: Options) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        write_model_and_lines(Path(folder), width=32, layers=1)
        growth = growth_of_preparation(Path(folder), megabytes=0.05 if options.quick else 4)
    yield target("Time, over the smaller text's", growth.time_ratio, at_most=FACTOR)
    yield target("Peak resident memory, over the smaller text's", growth.memory_ratio, at_most=1.1)
