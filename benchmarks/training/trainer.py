"""Loss, speed and memory beside transformers' Trainer, on the same weights and batches. Linux only."""

import statistics
import tempfile
from pathlib import Path

from training_peer import compare_with_trainer

from benchmarks.running import Lines, Options, table, target


def run(options: Options) -> Lines:
    width, layers, steps, repeats = (32, 1, 2, 1) if options.quick else (256, 4, 40, 3)
    with tempfile.TemporaryDirectory() as folder:
        runs = [compare_with_trainer(Path(folder), width, layers, steps) for _ in range(repeats)]
    rows = ((f"{one.worst_loss_difference:.1e}", f"{one.speed_ratio:.2f}", f"{one.memory_ratio:.2f}") for one in runs)
    yield from table(f"{steps} steps of a Llama of {layers} layers and width {width}", "loss | speed | memory", rows)
    yield target("Largest difference in the loss", max(one.worst_loss_difference for one in runs), at_most=1e-4)
    yield target("Speed, over Trainer's", statistics.median(one.speed_ratio for one in runs), at_least=1)
    yield target("Peak resident memory, over Trainer's", statistics.median(one.memory_ratio for one in runs), at_most=1)
