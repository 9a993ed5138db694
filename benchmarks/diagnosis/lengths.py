"""`memfit explain` finds the sequence lengths of simulated OOMs from the error alone.

Both sides are the same simulator, so this tests the search, and not its match with real GPUs.
"""

import random
import statistics
from typing import Any

from memory_errors import predicted_message

import memfit
from benchmarks.running import Lines, Options, processor_seconds, table, target

_FAILURES = 30
_LONGEST = {
    "distilgpt2": 1024,
    "gpt2": 1024,
    "bert-base": 512,
    "bart-base": 1024,
    "t5-small": 4096,
    "longformer-base": 4096,
    "llama-3.2-1b": 8192,
}
_CARDS = "t4", "v100-16gb", "rtx-3060", "rtx-4090", "a100-40gb"


def run(options: Options) -> Lines:
    firsts, listed, seconds = [], [], []

    def row(number: int) -> tuple[object, ...]:
        failed = _failure(random.Random(number), list(_LONGEST)[number % len(_LONGEST)], is_round=number % 3 != 2)
        start = processor_seconds()
        found = memfit.explain(predicted_message(failed), failed.job.model, batch=failed.batch, fixes=False, quiet=True)
        seconds.append(processor_seconds() - start)
        matches = found.reproduction.matches
        holds = [bool(each.seq and (each.shortest_seq or each.seq) <= failed.seq <= each.seq) for each in matches]
        firsts.append(any(holds[:1]))
        listed.append(any(holds))
        hidden = f"{failed.device.name}, {failed.job.precision}" + ", checkpointing" * failed.recipe.checkpointing
        answers = ", ".join(dict.fromkeys(str(each.seq or "any") for each in matches)) or "none"
        return failed.job.model, failed.batch, hidden, failed.seq, answers + " (missed)" * (not any(holds))

    rows = map(row, options.some(range(_FAILURES)))
    yield from table("Hidden lengths", "model | batch | also hidden | length | answers", rows)
    yield f"\nThe first answer is right in {sum(firsts)}. The median search took {statistics.median(seconds):.0f} s."
    yield target("Share whose true length is listed", statistics.fmean(listed), at_least=0.9)


def _failure(chance: random.Random, model: str, is_round: bool) -> memfit.Forecast:
    """At the first batch that fails in forward or backward. In loading or the optimizer the length leaves no trace."""
    while True:
        card, longest = chance.choice(_CARDS), _LONGEST[model]
        seq = chance.randint(longest // 4, longest)
        half = "fp16" if card in _CARDS[:2] else "bf16"
        options: dict[str, Any] = {"seq": seq - seq % 64 * is_round, "checkpointing": chance.random() < 0.2}
        options["precision"] = chance.choice(["fp32", f"amp-{half}", half])
        batch = 1 << max(chance.choice([2**14, 2**15, 2**16]) // seq, 1).bit_length()
        while (forecast := memfit.estimate(model, card, batch=batch, **options)).is_worth_trying:
            batch *= 2
        if forecast.out_of_memory and forecast.out_of_memory.site.phase in ("forward", "backward"):
            return forecast
