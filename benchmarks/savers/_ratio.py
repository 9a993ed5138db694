"""What the savers' benchmarks share: one comparison with plain transformers, and how it is measured."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import transformers
from peak_memory import peak_bytes

from benchmarks.running import Lines, target
from memfit.core.units import format_bytes

Run = Callable[[], object]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    """Above what was allocated when the run began."""


@dataclass(frozen=True)
class Ratio:
    case: str
    plain: Cost | None
    """None where the plain model is too large to run."""
    saved: Cost
    min_speedup: float | None = None
    min_memory_ratio: float | None = None
    """3 asks for a third of the memory."""

    @property
    def speedup(self) -> float | None:
        return self.plain.seconds / self.saved.seconds if self.plain else None

    @property
    def memory_ratio(self) -> float | None:
        return self.plain.peak_bytes / self.saved.peak_bytes if self.plain else None

    def __str__(self) -> str:
        text = f"{self.case}: {self.saved.seconds:.3f} s, {format_bytes(self.saved.peak_bytes)}"
        if self.plain:
            text += f"; plain {self.plain.seconds:.3f} s, {format_bytes(self.plain.peak_bytes)}"
            text += f"; {self.speedup:.2f} times the speed, 1/{self.memory_ratio:.2f} of the memory"
        return text


def llama(words: int, width: int, layers: int, device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to(device).train()


def costs(*runs: Run, device: str = "cpu", repeats: int = 3) -> list[Cost]:
    """The peak of each run, which also warms it up, then its best time. They take turns, so that drift hits all alike.

    A run should leave nothing behind: end it with `zero_grad()`.
    """
    peaks = [peak_bytes(run, device) for run in runs]
    rounds = [[_seconds(run, device) for run in runs] for _ in range(repeats)]
    return [Cost(min(times), peak) for times, peak in zip(zip(*rounds, strict=True), peaks, strict=True)]


def report(ratios: Iterable[Ratio]) -> Lines:
    for ratio in ratios:
        yield f"\n{ratio}"
        if ratio.min_speedup:
            yield target(f"Speed over plain, {ratio.case}", ratio.speedup, at_least=ratio.min_speedup)
        if ratio.min_memory_ratio:
            yield target(f"Plain memory over ours, {ratio.case}", ratio.memory_ratio, at_least=ratio.min_memory_ratio)


def _seconds(run: Run, device: str) -> float:
    # On one thread, processor time is wall time less whatever else the machine was doing.
    clock = time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    synchronize = torch.accelerator.synchronize if device != "cpu" else lambda: None
    synchronize()
    start = clock()
    run()
    synchronize()
    return clock() - start
