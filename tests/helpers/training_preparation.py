"""Prepare a text and one ten times larger, each in a process of its own, and compare their time and memory."""

import os
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from training_turns import Turns, in_turns, peak_resident_bytes

FACTOR = 10


@dataclass(frozen=True)
class Growth:
    time_ratio: float
    memory_ratio: float


def growth_of_preparation(folder: Path, megabytes: float) -> Growth:
    """The small text is prepared ten times over, so that both processes are at work from start to end."""
    rng, words = random.Random(0), Path(random.__file__).read_text().split()
    for name, size in (("small.txt", megabytes), ("large.txt", FACTOR * megabytes)):
        with (folder / name).open("w") as file:
            while file.tell() < size * 10**6:
                file.write(" ".join(rng.choices(words, k=12)) + "\n")
    small, large = in_turns(folder, [__file__, "small.txt", str(FACTOR)], [__file__, "large.txt", "1"])
    (large_seconds,), small_seconds = large["totals"], statistics.fmean(small["totals"])
    return Growth(large_seconds / small_seconds, large["peaks"][0] / small["peaks"][0])


def _prepare(name: str, times: int) -> None:
    """Always into an empty cache. The peak is taken after reading 200 batches from all over the text."""
    from memfit.core.data import Data
    from memfit.core.job import Job
    from memfit.data.preparing import prepare
    from memfit.models.sources import find_model

    turns, totals, peaks = Turns(), [], []
    with tempfile.TemporaryDirectory(dir=".") as caches:
        os.environ["MEMFIT_CACHE"] = caches
        job = Job("start", seq=256), find_model("start"), "start"
        prepare(Data("lines.txt"), *job, lambda *_: None)  # Only for its imports.
        for number in range(times):
            os.environ["MEMFIT_CACHE"] = str(Path(caches, str(number)))
            earlier_seconds = sum(turns.seconds)
            turns.wait()
            examples = prepare(Data(name), *job, lambda *_: turns.wait()).training
            turns.end()
            totals.append(sum(turns.seconds) - earlier_seconds)
            for first in range(0, len(examples) - 8, max(1, len(examples) // 200)):
                examples.batch(range(first, first + 8), 0)
            peaks.append(peak_resident_bytes())
    turns.report(totals=totals, peaks=peaks)


if __name__ == "__main__":
    _prepare(sys.argv[1], int(sys.argv[2]))
