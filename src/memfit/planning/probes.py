"""The planner's work in the simulator's process: outline a step on a shortened model, or simulate it whole.

A shortened model has only a few blocks of each stack, which stand in for the rest.
"""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, filterfalse
from typing import Any

import torch

from memfit.allocator.caching import CachingAllocator
from memfit.allocator.replay import replay
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.forecast import Forecast
from memfit.core.job import Job, Recipe
from memfit.core.limits import MAX_TOKENS
from memfit.core.trace import Section, Trace
from memfit.estimation.estimator import SimulatedJob, forecast_job, forecast_ranks, simulate_job, simulating
from memfit.estimation.findings import mask_may_help
from memfit.estimation.forecast import roomiest_settings
from memfit.estimation.host import SHARD_BYTES
from memfit.estimation.labels import BUCKETS
from memfit.estimation.timing import launching_seconds, section_times
from memfit.models.parts import find_blocks
from memfit.models.positions import has_global_attention, longest_seq
from memfit.models.sources import ModelSource
from memfit.parallel.strategy import strategy_of
from memfit.parallel.zero import GROUP_ELEMENTS, stage_of
from memfit.planning.outline import Outline, Probe, Stretch, Survey, Traits
from memfit.simulator.internals import local
from memfit.simulator.recorder import Recorder
from memfit.training.workload import Workload

_NOTHING = Stretch(None, 0, 0, 0)
_LISTS_BY_LAYER = ("layer_types", "attention_window")
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_LAUNCH_BOUND_SHARE = 0.8
_MICRO_BATCHES = 2  # The second runs beside the first's gradients.


@dataclass(frozen=True)
class _Stack:
    blocks: list[torch.nn.Module]
    """Those that are left."""
    stand_ins: list[int]
    """For each block that the model had, the one of those that is like it."""


def confirm(source: ModelSource, job: Job, recipe: Recipe, device: Device, tunes_allocator: bool) -> Forecast:
    """Allocator settings are tried on the one trace, and are taken only if the default ones leave too little room."""
    run = simulate_job(source, job, recipe, device)
    if tunes_allocator:
        settings = roomiest_settings(run.trace, run.device, AllocatorSettings.parse(recipe.alloc_conf), run.findings)
        run = dataclasses.replace(run, recipe=dataclasses.replace(run.recipe, alloc_conf=str(settings)))
    if run.mask_may_help:
        return forecast_job(source, job, run.recipe, device, any_padding=True)
    return forecast_ranks(source, job, run.recipe, device, run)


def probe(source: ModelSource, job: Job, recipe: Recipe, device: Device, shorten: bool, replays: bool) -> Probe:
    with _stepped(source, job, recipe, device, shorten) as (run, stacks):
        stranded_bytes = _stranded_bytes(run.recorder.trace()) if replays else 0
        return Probe(_outline(run, stacks, recipe.grad_accum), _traits(run, stacks), stranded_bytes)


def survey(source: ModelSource, job: Job, recipe: Recipe, device: Device, shorten: bool) -> Survey:
    """What a second example adds tells the work that follows the tokens from the work that follows the weights."""
    assert device.speed is not None
    with _stepped(source, job, recipe, device, shorten) as (run, stacks):
        traits, left_out, model = _traits(run, stacks), _left_out(stacks), run.workload.model
        config = run.workload.base_model.config.get_text_config()
        experts = max((getattr(config, name, None) or 0 for name in _EXPERT_COUNTS), default=0)
        weight_bytes = _total(model, left_out, lambda weight: weight.nbytes)
        gradient_bytes = _total(model, left_out, lambda weight: weight.nbytes * weight.requires_grad)
        trained_parameters = _total(model, left_out, lambda weight: weight.numel() * weight.requires_grad)
        stacked = _total(model, left_out, lambda weight: weight.nbytes * (weight.dim() == 3 and len(weight) == experts))
        one = _timed(run, stacks, launch_seconds=0)
        rates = {"work_per_second": {}, "product_bytes_per_second": {}, "memory_bytes_per_second": math.inf}
        launches = _timed(run, stacks, **rates, cached_bytes_per_second=None, fresh_bytes_per_second=None)
    passes, activation_bytes = _passes(one), one.peak_bytes - one.floor_bytes
    if 2 * recipe.batch * max(traits.job.seq or 1, traits.job.target_seq or 1) <= MAX_TOKENS:
        with _stepped(source, job, dataclasses.replace(recipe, batch=2 * recipe.batch), device, shorten) as second:
            two = _timed(*second, launch_seconds=0)
        passes = [max(more - less, 0) for more, less in zip(_passes(two), passes, strict=True)]
        activation_bytes = _kept_bytes(two) - _kept_bytes(one)
    hidden_bytes = (traits.job.seq or 0) * (getattr(config, "hidden_size", None) or 0)
    heads = getattr(config, "num_attention_heads", None)
    return Survey(
        traits=traits,
        weight_bytes=weight_bytes,
        gradient_bytes=gradient_bytes,
        trained_parameters=trained_parameters,
        state_bytes=max(one.resident_bytes - weight_bytes, 0),
        activation_bytes=max(activation_bytes, 0) // recipe.batch,
        hidden_bytes=hidden_bytes * (4 if job.precision == "fp32" else 2),
        forward_seconds=passes[0] / recipe.batch,
        backward_seconds=passes[1] / recipe.batch,
        fixed_seconds=max(sum(_passes(one)) - sum(passes), 0),
        launch_seconds=sum(_passes(launches)),
        update_seconds=one.stretches[-1].seconds,
        key_share=(getattr(config, "num_key_value_heads", None) or heads) / heads if isinstance(heads, int) else 0,
        experts=experts,
        expert_share=stacked / max(weight_bytes, 1),
    )


@contextmanager
def _stepped(
    source: ModelSource, job: Job, recipe: Recipe, device: Device, shorten: bool
) -> Iterator[tuple[SimulatedJob, list[_Stack]]]:
    stacks: list[_Stack] = []
    simulated = dataclasses.replace(recipe, grad_accum=min(recipe.grad_accum, _MICRO_BATCHES))
    # Sharded weights are gathered one block ahead in backward, which near the first block cannot be done.
    lead = 2 if strategy_of(recipe).shards_weights else 1

    def edit(model: Any) -> None:
        stacks.extend(_find_stacks(model, shorten, lead))

    with simulating(source, job, simulated, device, edit) as run:
        run.train(micro_batches=1)
        _mark_blocks(stacks, run.recorder)
        run.train()
        yield run, stacks


def _timed(run: SimulatedJob, stacks: list[_Stack], **rates: Any) -> Outline:
    """Its outline on a device with other rates."""
    card, other = run.workload.card, copy.copy(run)
    assert card.speed is not None
    card = dataclasses.replace(card, speed=dataclasses.replace(card.speed, **rates))
    other.workload = dataclasses.replace(run.workload, card=card)
    return _outline(other, stacks, 1)


def _passes(outline: Outline) -> list[float]:
    """The time of forward, and of backward."""
    return [sum(each.seconds for each in outline.stretches if each.pass_number == number) for number in (1, 2)]


def _kept_bytes(outline: Outline) -> int:
    return sum(each.kept_bytes for each in outline.stretches if each.pass_number == 1)


def _find_stacks(model: Any, shorten: bool, lead: int) -> list[_Stack]:
    """In the order in which checkpointing numbers the blocks. The `lead` first ones stand only for themselves."""
    blocks = find_blocks(model)
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    lists = [each for each in lists if len(each) and set(each) <= set(blocks)]
    if [block for each in lists for block in each] != blocks:  # Some are shared, or are held in another way.
        return [_Stack(blocks, list(range(len(blocks))))] if blocks else []
    return [
        _shortened(each, model.config, lead) if shorten else _Stack(list(each), list(range(len(each))))
        for each in lists
    ]


def _shortened(blocks: torch.nn.ModuleList, config: Any, lead: int) -> _Stack:
    """The first and last blocks differ from the others in what they release, so each keeps a place of its own."""
    likeness = [_likeness(block, number, len(blocks), config.get_text_config()) for number, block in enumerate(blocks)]
    middle = [likeness.index(kind, lead) for kind in likeness[lead:-1]]
    last = max(middle, default=lead - 1) + 1
    if last + 1 >= len(blocks):
        return _Stack(list(blocks), list(range(len(blocks))))
    del blocks[last + 1 :]
    return _Stack(list(blocks), [*range(lead), *middle, last])


def _likeness(block: torch.nn.Module, number: int, count: int, config: Any) -> object:
    lists = (getattr(config, name, None) for name in _LISTS_BY_LAYER)
    settings = [values[number] for values in lists if isinstance(values, list) and len(values) == count]
    return settings, [type(module) for module in block.modules()], [weight.shape for weight in block.parameters()]


def _stranded_bytes(trace: Trace) -> int:
    replayed = replay(trace, CachingAllocator(None, AllocatorSettings(expandable_segments=True)))
    return replayed.peak_reserved_bytes - replayed.peak_allocated_bytes


def _mark_blocks(stacks: list[_Stack], recorder: Recorder) -> None:
    """A block's backward begins when the gradient of its output is ready."""

    def in_backward(tensors: Any, place: str) -> None:
        hidden = next((each for each in tensors if isinstance(each, torch.Tensor)), None)
        if hidden is not None and hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(lambda _: recorder.mark(place))

    def follow(block: torch.nn.Module, stack: int, number: int, is_last: bool) -> None:
        def enter(_: Any, args: Any, kwargs: Any) -> None:
            if recorder.sites.phase == "forward":
                recorder.mark(f"{stack}.{number}")
                in_backward([*args, *kwargs.values()] if number == 0 else [], f"{stack}.end")

        def leave(_: Any, __: Any, output: Any) -> None:
            if recorder.sites.phase == "forward":
                in_backward(output if isinstance(output, (tuple, list)) else [output], f"{stack}.{number}")
                if is_last:
                    recorder.mark(f"{stack}.end")

        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(leave)

    for index, stack in enumerate(stacks):
        for number, block in enumerate(stack.blocks):
            follow(block, index, number, number == len(stack.blocks) - 1)


def _outline(run: SimulatedJob, stacks: list[_Stack], micro_batches: int) -> Outline:
    trace, recipe = run.recorder.trace(), run.workload.recipe
    left_out = _left_out(stacks)
    trained_bytes, scale = _trained(run.workload.model, left_out, _own_bytes)
    resident_bytes, sections = _resident_bytes(run, trace, left_out, micro_batches, scale), trace.sections
    if stage_of(recipe) == 3:
        gathered_bytes, sections = _gathered_apart(trace, _total(run.workload.model, left_out, _own_bytes))
        resident_bytes += gathered_bytes
    found: dict[tuple[int, str, str], Stretch] = {}
    for section in sections:
        key = section.micro_batch, section.phase, section.place
        found[key] = _after(found.get(key, _NOTHING), section, trace, run.workload)
    stretches = []
    is_last_apart = recipe.parallel and micro_batches > 1  # Only it exchanges the gradients.
    counts = [micro_batches - 1, 1] if is_last_apart else [1, micro_batches - 1]
    for micro_batch, repeats in enumerate(counts[: recipe.grad_accum]):
        for phase, place, block in _places(stacks):
            one = found.get((micro_batch, phase, place), _NOTHING)
            times = repeats * one.seconds, repeats * one.spare_seconds
            number = 2 * micro_batch + (phase == "backward") + 1
            stretches.append(Stretch(block, one.kept_bytes, one.rise_bytes, *times, number))

    stretches.append(_update(found[recipe.grad_accum - 1, "optimizer", ""], run, left_out, scale))

    state_bytes, pinned_bytes = run.simulation.host.current_bytes, run.simulation.host.peak_bytes
    ranks = run.workload.card.local_ranks(recipe)
    if run.simulation.offloads_shards:  # The gradients are there too, but only for part of the step.
        state_bytes = pinned_bytes
    kernels, speed = [each for section in trace.sections for each in section.kernels], run.workload.card.speed
    assert speed is not None
    return Outline(
        resident_bytes=resident_bytes,
        stretches=tuple(stretches),
        host_bytes=int(min(trained_bytes * scale, SHARD_BYTES) + ranks * state_bytes * scale),
        offloaded_bytes=ranks * (pinned_bytes - state_bytes) // max(sum(len(stack.blocks) for stack in stacks), 1),
        matmul_flops=sum(each.work for each in kernels if each.family == "product"),
        is_launch_bound=launching_seconds(kernels, speed)
        > _LAUNCH_BOUND_SHARE * sum(s.seconds for s in found.values()),
    )


def _own_bytes(weight: torch.Tensor) -> int:
    """ZeRO-3 leaves a weight empty, so there it is the whole weight's."""
    return weight.ds_numel * weight.itemsize if hasattr(weight, "ds_numel") else local(weight).nbytes


def _gathered_apart(trace: Trace, model_bytes: int) -> tuple[int, tuple[Section, ...]]:
    """ZeRO-3 keeps the weights that it will soon reuse. That depends on depth, so the most counts throughout."""

    def is_weight(event: int) -> bool:
        return trace.allocations[max(event, ~event)].kind == "weights"

    seen_bytes = trace.kept_and_rise_bytes(e for each in trace.sections for e in each.events if is_weight(e))[1]
    rest = (each._replace(events=tuple(filterfalse(is_weight, each.events))) for each in trace.sections)
    return max(seen_bytes, min(model_bytes, 2 * GROUP_ELEMENTS)), tuple(rest)


def _after(earlier: Stretch, section: Section, trace: Trace, workload: Workload) -> Stretch:
    kept_bytes, rise_bytes = trace.kept_and_rise_bytes(section.events)
    working, hidden, waiting = section_times(section, trace, workload.card, workload.recipe)
    times = earlier.seconds + working + waiting, earlier.spare_seconds + working - hidden
    highest_bytes = max(earlier.rise_bytes, earlier.kept_bytes + rise_bytes)
    return Stretch(None, earlier.kept_bytes + kept_bytes, highest_bytes, *times)


def _places(stacks: list[_Stack]) -> Iterator[tuple[str, str, int | None]]:
    """Each stretch of the whole model's pass: its phase, its stand-in's place, and its block's number."""
    firsts = accumulate((len(stack.stand_ins) for stack in stacks), initial=0)
    by_stack = [
        [(f"{index}.{stand_in}", first + number) for number, stand_in in enumerate(stack.stand_ins)]
        for index, (stack, first) in enumerate(zip(stacks, firsts, strict=False))
    ]
    for phase, direction in (("forward", 1), ("backward", -1)):
        yield phase, "", None
        for index, places in list(enumerate(by_stack))[::direction]:
            yield from ((phase, place, block) for place, block in places[::direction])
            yield phase, f"{index}.end", None


def _resident_bytes(
    run: SimulatedJob, trace: Trace, left_out: Counter[torch.nn.Module], micro_batches: int, scale: float
) -> int:
    copies = {run.names[module]: 1 + count for block, count in left_out.items() for module in block.modules()}
    events = [event for step in trace.steps for event in step]
    before = events[: len(events) - sum(len(section.events) for section in trace.sections)]
    live = [trace.allocations[index] for index in {e for e in before if e >= 0} - {~e for e in before if e < 0}]
    state = ("weights", "optimizer_state")
    held_bytes = sum(each.size_bytes * (copies.get(each.site.module, 1) if each.kind in state else 1) for each in live)
    held_bytes += int((scale - 1) * sum(each.size_bytes for each in live if each.site.module == BUCKETS))
    modules = set(run.names.values())  # ZeRO keeps its state in flat buffers that none of them owns.
    flat = [each for each in live if stage_of(run.workload.recipe) and each.site.module not in modules]
    share_bytes = _trained(run.workload.model, left_out, _own_bytes)[0] // run.workload.recipe.devices
    gradient_bytes = sum(each.size_bytes for each in flat if each.kind == "gradients")  # Its buckets do not grow.
    held_bytes += int(
        (scale - 1) * (sum(each.size_bytes for each in flat if each.kind in state) + min(gradient_bytes, share_bytes))
    )
    batch_bytes = sum(each.size_bytes for each in live if each.site.module == "(batch)")
    return held_bytes + batch_bytes * micro_batches // run.workload.recipe.grad_accum - batch_bytes


def _left_out(stacks: list[_Stack]) -> Counter[torch.nn.Module]:
    """For each block that is left, how many more it stands for."""
    left_out = Counter(stack.blocks[number] for stack in stacks for number in stack.stand_ins)
    left_out.subtract(block for stack in stacks for block in stack.blocks)
    return left_out


def _total(model: Any, left_out: Counter[torch.nn.Module], size: Callable[[torch.Tensor], int]) -> int:
    """Over the whole model's weights."""
    return sum(count * sum(map(size, module.parameters())) for module, count in ((model, 1), *left_out.items()))


def _trained(model: Any, left_out: Counter[torch.nn.Module], size: Callable[[torch.Tensor], int]) -> tuple[int, float]:
    """The shortened model's trained weights, and how many times that the whole model's are."""
    own, whole = (_total(model, more, lambda each: size(each) * each.requires_grad) for more in (Counter(), left_out))
    return own, 1 + (whole - own) / max(own, 1)


def _update(probed: Stretch, run: SimulatedJob, left_out: Counter[torch.nn.Module], scale: float) -> Stretch:
    """Launches grow with the number of weights, and the rest with their size."""
    recipe, speed = run.workload.recipe, run.workload.card.speed
    assert speed is not None
    launching = launching_seconds(run.recorder.kernels or (), speed)
    seconds = launching * _trained(run.workload.model, left_out, lambda _: 1)[1] + (probed.seconds - launching) * scale
    # foreach holds a temporary for every weight at once. The others hold one weight's, or none.
    grows = recipe.optimizer_impl == "foreach" and not ("optimizer" in recipe.offload or recipe.step_in_backward)
    growth = scale if grows or stage_of(recipe) else 1  # ZeRO widens all of a rank's gradients to fp32.
    if stage_of(recipe) == 3:  # It does so for one group at a time.
        own_bytes = _trained(run.workload.model, left_out, _own_bytes)[0] / recipe.devices
        growth = min(growth, max(2 * GROUP_ELEMENTS / max(own_bytes, 1), 1))
    return Stretch(None, 0, int(probed.rise_bytes * growth), seconds, probed.spare_seconds * scale)


def _traits(run: SimulatedJob, stacks: list[_Stack]) -> Traits:
    workload, kernels = run.workload, run.simulation.attention_kernels
    model = workload.base_model
    config = model.config.get_text_config()
    ops = (kernel for section in run.recorder.trace().sections for kernel in section.kernels)
    return Traits(
        job=workload.job,
        is_causal=workload.resolved.task.is_causal,
        predicts_tokens=workload.resolved.task.predicts_tokens,
        blocks=sum(len(stack.stand_ins) for stack in stacks),
        attention=workload.resolved.attention,
        has_windows=has_global_attention(model.config),
        longest_seq=longest_seq(workload.job, model),
        kernels_differ=bool(getattr(config, "attn_logit_softcapping", None)),
        may_lack_fused_kernel="math" in kernels or mask_may_help(workload, kernels),
        has_dropout=any(each.family == "random" and each.work > 1 for each in ops),  # LayerDrop draws one number.
        has_batch_norm=any(hasattr(module, "running_mean") for module in model.modules()),
        has_router_loss=bool(getattr(config, "output_router_logits", False)),
        model_type=model.config.model_type,
        runs_flash=set(kernels) == {"flash"},
    )
