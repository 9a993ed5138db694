"""The setups that a failed run may have had: what the flags and the log fix, and the likely values of the rest.

That covers its options, the batch sizes and sequence lengths that people tend to choose, and its GPU.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any, NamedTuple

from memfit.core.catalogue import devices, find_device
from memfit.core.device import Device
from memfit.core.errors import InputError
from memfit.core.job import LAYOUT_OPTIONS, Job, Recipe
from memfit.core.limits import MAX_TOKENS
from memfit.core.packages import Package, packages_of
from memfit.core.units import MIB, format_bytes
from memfit.diagnosis.incident import libraries_in
from memfit.diagnosis.messages import Figures

_TAKEN_AS_THEY_ARE = "batch", "grad_accum", "devices", "optimizer", "optimizer_impl", "alloc_conf", "lora", "quantize"
_USUAL_RANK = 16
_LIKELIEST_STAGES = "zero2", "zero3", "zero1"
# A setup's cost is about the logarithm of the odds against it.
_LESS_USUAL, AGAINST_THE_STACK = 0.5, 4.0
_MOST_COMPILED = 3  # Each setup is compiled at two or three sizes.
_LONGEST_SEQ = 2**18
_ROUND_SEQ, _USUAL_SEQ = 32, 512
_COST_OF_A_HALVING = 0.7  # Twice as many lengths are that round.
_USUAL_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_ANY_BATCHES = (*range(1, 65), *range(72, 513, 8))
_SAME_SHARE = 0.03  # Drivers, ECC and operating systems each keep a different part of one GPU.
_ALIKE_SHARE = 0.005
_PRINTED_BYTES = 16 * MIB  # Three figures, each printed to a hundredth of a GiB.


@dataclass(frozen=True)
class ModelFacts:
    job: Job
    """With its task and default lengths."""
    longest_seq: int | None
    window: int
    """Longformer and LED pad to a multiple of it. Zero for other models."""
    is_eager: bool
    adapters: dict[str, Any]
    """The LoRA that trains as many parameters as the log says, if there is one."""
    is_partly_trained: bool


class Setup(NamedTuple):
    options: dict[str, Any]
    cost: float


def stated_layout(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The log's strategy and offloads. They need the number of GPUs, and give way to flags for another strategy."""
    if "devices" not in settings | flags or "parallel" not in settings:
        return {}
    layout: dict[str, Any] = {name: settings[name] for name in ("parallel", "offload") if name in settings}
    given = {name: value for name, value in flags.items() if name in LAYOUT_OPTIONS}
    options: dict[str, Any] = layout | {"devices": settings.get("devices")} | given
    try:
        recipe = Recipe(**options)
    except InputError:
        return {}
    return layout if recipe.parallel == layout["parallel"] else {}


def stated_options(settings: dict[str, Any], facts: ModelFacts) -> dict[str, Any]:
    """The other options that the log settles, of those that mean something for this model."""
    options = {name: settings[name] for name in _TAKEN_AS_THEY_ARE if name in settings}
    if facts.adapters or settings.get("adapters"):
        options = {"lora": _USUAL_RANK} | options | facts.adapters
    elif "trainable_parameters" in settings and not facts.is_partly_trained:
        options.pop("lora", None)  # Scripts print a default rank whether or not they use it.
    if facts.window and "global_tokens" in settings:
        options["global_tokens"] = settings["global_tokens"]
    if facts.job.target_seq and "target_seq" in settings:
        options["target_seq"] = settings["target_seq"]
    if settings.get("attention") and not facts.is_eager:
        options["attention"] = settings["attention"]
    options |= libraries_in(settings)
    return options | ({"checkpointing": True} if settings.get("checkpointing") else {})


def setups(known: dict[str, Any], settings: dict[str, Any], facts: ModelFacts, device: Device) -> list[Setup]:
    """The likeliest first."""
    found = []
    for place, precision in enumerate(_precisions(known, settings, facts, device)):
        plain = Setup({"precision": precision}, place * _LESS_USUAL)
        found.append(plain)
        if "checkpointing" not in known:
            cost = AGAINST_THE_STACK if settings.get("checkpointing") is False else 3 * _LESS_USUAL
            found.append(Setup(plain.options | {"checkpointing": True}, plain.cost + cost))
        if "attention" not in known and not facts.is_eager:  # As it was for most models until 2024.
            found.append(Setup(plain.options | {"attention": "eager"}, plain.cost + 4 * _LESS_USUAL))
    if has_unknown_stage(settings, known):
        stages = list(enumerate(_LIKELIEST_STAGES))
        found = [Setup(each.options | {"parallel": name}, each.cost + cost) for each in found for cost, name in stages]
    packages = packages_of(Recipe(**libraries_in(known)))
    jobs = (dataclasses.replace(facts.job, precision=setup.options["precision"]) for setup in found)
    possible = list(compress(found, (not any(each.obstacle(job, device) for each in packages) for job in jobs)))
    return sorted(possible or found, key=lambda setup: setup.cost)[: _MOST_COMPILED if known.get("compile") else None]


def has_unknown_stage(settings: dict[str, Any], known: dict[str, Any]) -> bool:
    """The stack shows DeepSpeed, and only the number of GPUs is known of its layout."""
    return "deepspeed" in settings and known.keys() & {*LAYOUT_OPTIONS} == {"devices"}


def _precisions(known: dict[str, Any], settings: dict[str, Any], facts: ModelFacts, device: Device) -> Iterator[str]:
    """fp16 and bf16 need the same memory, except in eager attention's softmax."""
    if "precision" in known:
        yield known["precision"]
        return
    if stated := settings.get("precision"):
        yield stated
        yield from ["bf16"] * (stated == "amp-bf16")  # Trainer's bf16=True is often given 16-bit weights.
        return
    half = "fp16" if device.emulates_bf16 else "bf16"
    yield from ["fp32"] * (not settings.get("autocast"))
    yield f"amp-{half}"
    yield from [half] * (half == "bf16" or not settings.get("autocast"))
    yield from ["amp-fp16"] * (half == "bf16" and (facts.is_eager or known.get("attention") == "eager"))


def job_and_recipe(model: str, options: dict[str, Any]) -> tuple[Job, Recipe]:
    of_recipe = {each.name for each in fields(Recipe)}
    job = Job(model, **{name: value for name, value in options.items() if name not in of_recipe})
    return job, Recipe(**{name: value for name, value in options.items() if name in of_recipe})


@dataclass(frozen=True)
class Sizes:
    facts: ModelFacts
    known: dict[str, Any]
    named_seq: int | None
    """A length that the log mentions, which may be only a limit."""

    def lengths(self, batch: int) -> range:
        """An image model has none, and 1 stands for that."""
        if self.facts.job.seq is None or "seq" in self.known:
            return range(seq := self.known.get("seq", 1), seq + 1)
        step = self.facts.window or self.known.get("context_parallel") or 1
        return range(step, min(self.facts.longest_seq or _LONGEST_SEQ, MAX_TOKENS // batch) + 1, step)

    def batches(self) -> Sequence[int]:
        if "batch" in self.known:
            return [self.known["batch"]]
        return _USUAL_BATCHES if len(self.lengths(1)) > 1 else _ANY_BATCHES

    def oddness(self, batch: int, seq: int) -> float:
        """A cost, as of setups. Zero for a multiple of 512 in a batch that is a power of two, or for given sizes."""
        halvings = 0 if self._is_named(seq) else max(_USUAL_SEQ.bit_length() - (seq & -seq).bit_length(), 0)
        return halvings * _COST_OF_A_HALVING + ("batch" not in self.known and batch not in _USUAL_BATCHES)

    def is_round(self, seq: int) -> bool:
        return seq % _ROUND_SEQ == 0 or self._is_named(seq)

    def roundest(self, lengths: range) -> int:
        if self.named_seq and self.named_seq in lengths:
            return self.named_seq
        multiples = (lengths[-1] >> twos << twos for twos in reversed(range(lengths[-1].bit_length())))
        return next(seq for seq in multiples if seq in lengths)

    def _is_named(self, seq: int) -> bool:
        return seq == self.named_seq or len(self.lengths(1)) == 1


def has_logged_capacity(device: Device, figures: Figures) -> bool:
    return abs(device.memory_bytes - (figures.capacity or 0)) <= _SAME_SHARE * device.memory_bytes


def infer_gpu(figures: Figures, backend: str, packages: Sequence[Package] = ()) -> tuple[Device, str]:
    """From the capacity in the log and the packages that it ran, with the sentence that states this assumption."""
    capacity_bytes = figures.capacity or 0
    gpus = [gpu for gpu in devices() if gpu.backend == backend and has_logged_capacity(gpu, figures)]
    gpus = [gpu for gpu in gpus if backend != "cuda" or all(gpu.capability >= each.capability for each in packages)]
    if not gpus:
        reason = f"No listed GPU has {format_bytes(capacity_bytes)}, so a recent GPU's kernels and speed are assumed."
        return find_device(None, f"{capacity_bytes}B"), f"{reason} Name the nearest with --device."
    best = min(gpus, key=lambda gpu: (abs(gpu.memory_bytes - capacity_bytes), gpu.capability))
    alike = [gpu.name for gpu in gpus if abs(gpu.memory_bytes / best.memory_bytes - 1) < _ALIKE_SHARE]
    others = f" It could also be {' or '.join(name for name in alike if name != best.name)}." * (len(alike) > 1)
    reason = f"From its capacity, the GPU is assumed to be {best.name}.{others}"
    return find_device(best.name), f"{reason} --device overrides it."


def room_at_failure(device: Device, figures: Figures) -> int:
    """All that the allocator could have reserved. Where the catalogue agrees with the log, its figure is the finer."""
    if figures.reserved is None or figures.free is None:
        return device.usable_bytes
    room_bytes = figures.reserved + figures.free
    return device.usable_bytes if abs(room_bytes - device.usable_bytes) <= _PRINTED_BYTES else room_bytes


def as_found(device: Device, figures: Figures, unexplained_bytes: int) -> Device:
    """With no more room than the log shows, less what the real run held beyond the simulated one."""
    room_bytes, memory_bytes = device.usable_bytes, device.memory_bytes
    if has_logged_capacity(device, figures):
        if abs(memory_bytes - (figures.capacity or 0)) > _PRINTED_BYTES:
            memory_bytes = figures.capacity or 0
        limits = (
            room_at_failure(device, figures),
            figures.allowed or memory_bytes,
            memory_bytes - device.outside_bytes,
        )
        room_bytes = min(limits)
    context_bytes = min(memory_bytes - room_bytes + unexplained_bytes, memory_bytes)
    sources = device.sources | ({"context": "the log"} if context_bytes != device.context_bytes else {})
    return dataclasses.replace(device, memory_bytes=memory_bytes, context_bytes=context_bytes, sources=sources)
