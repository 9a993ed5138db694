"""Make jobs fail on the simulated GPU, and ask `memfit.explain` for the length from the message alone."""

import random
from dataclasses import dataclass
from typing import Any

import psutil

import memfit
from memfit.allocator.blocks import block_bytes, segment_bytes
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.diagnosis import Match
from memfit.core.forecast import Forecast
from memfit.core.units import GIB, KIB, MIB

LONGEST = {
    "distilgpt2": 1024,
    "gpt2": 1024,
    "bert-base": 512,
    "bart-base": 1024,
    "t5-small": 4096,
    "longformer-base": 4096,
    "llama-3.2-1b": 8192,
}
CARDS = "t4", "v100-16gb", "rtx-3060", "rtx-4090", "a100-40gb"


@dataclass(frozen=True)
class Trial:
    failed: Forecast
    matches: tuple[Match, ...]
    seconds: float

    @property
    def place(self) -> int | None:
        """Where the true length is among those listed, counted from 1."""
        seq = self.failed.seq or 0
        holds = (bool(each.seq and (each.shortest_seq or each.seq) <= seq <= each.seq) for each in self.matches)
        return next((place for place, is_true in enumerate(holds, start=1) if is_true), None)


def trial(number: int) -> Trial:
    failed = _failure(random.Random(number), list(LONGEST)[number % len(LONGEST)], is_round=number % 3 != 2)
    start = _cpu_seconds()
    diagnosis = memfit.explain(complaint(failed), failed.job.model, batch=failed.batch, fixes=False, quiet=True)
    assert diagnosis.reproduction is not None
    return Trial(failed, diagnosis.reproduction.matches, _cpu_seconds() - start)


def _cpu_seconds() -> float:
    """With the simulator's process."""
    return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(), *psutil.Process().children()))


def complaint(forecast: Forecast) -> str:
    failure, device = forecast.out_of_memory, forecast.device
    assert failure is not None
    request = segment_bytes(block_bytes(failure.requested_bytes), AllocatorSettings())
    return (
        f"CUDA out of memory. Tried to allocate {_size(request)}. GPU 0 has a total capacity of "
        f"{_size(device.memory_bytes)} of which {_size(device.usable_bytes - failure.reserved_bytes)} is free. Of the "
        f"allocated memory {_size(failure.allocated_bytes)} is allocated by PyTorch, and "
        f"{_size(failure.reserved_bytes - failure.allocated_bytes)} is reserved by PyTorch but unallocated."
    )


def _failure(chance: random.Random, model: str, is_round: bool) -> Forecast:
    """At the first batch that fails in forward or backward. In loading or the optimizer the length leaves no trace."""
    while True:
        card, longest = chance.choice(CARDS), LONGEST[model]
        seq = chance.randint(longest // 4, longest)
        half = "fp16" if card in CARDS[:2] else "bf16"
        options: dict[str, Any] = {"seq": seq - seq % 64 * is_round, "checkpointing": chance.random() < 0.2}
        options["precision"] = chance.choice(["fp32", f"amp-{half}", half])
        batch = 1 << max(chance.choice([2**14, 2**15, 2**16]) // seq, 1).bit_length()
        while (forecast := memfit.estimate(model, card, batch=batch, **options)).is_worth_trying:
            batch *= 2
        if forecast.out_of_memory and forecast.out_of_memory.site.phase in ("forward", "backward"):
            return forecast


def _size(size_bytes: int) -> str:
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    return next((f"{size_bytes / unit:.2f} {name}" for unit, name in units if size_bytes > unit), f"{size_bytes} bytes")
