"""Measure the graph that the partitioners cut, from a simulated step of the whole model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memfit.core.device import Device, Kernel
from memfit.core.job import LAYOUT_OPTIONS, Job, Recipe
from memfit.core.partition import module_name
from memfit.core.trace import Section, Trace
from memfit.estimation.estimator import SimulatedJob, simulating
from memfit.estimation.timing import kernel_seconds, section_seconds
from memfit.models.sources import ModelSource
from memfit.parallel.internals import tree_leaves
from memfit.pipeline.channel import message_seconds
from memfit.pipeline.dataflow import Dataflow
from memfit.pipeline.partitioners import Graph, Tie, Unit
from memfit.pipeline.parts import find_parts, intercept


class _End(NamedTuple):
    """Where a unit ends. `last` and `opens` are the `Unit`'s."""

    last: str
    opens: str | None
    next_part: int
    """The number of the first part that has not ended by then."""


class _Cost(NamedTuple):
    kept_bytes: int
    rise_bytes: int
    seconds: float


def measure_graph(source: ModelSource, job: Job, recipe: Recipe, device: Device, flow: Dataflow) -> Graph:
    defaults = {name: getattr(Recipe, name) for name in LAYOUT_OPTIONS}
    whole = dataclasses.replace(recipe, grad_accum=1, partition=None, **defaults)
    with simulating(source, job, whole, device) as run:
        ends = _ends(run.workload.base_model, flow, may_open=not (run.workload.recipe.checkpointing or recipe.tiling))
        output_bytes = _mark_units(run, [end.last for end in ends])
        run.recorder.begin_step()  # The first step has no sections.
        run.train()
        trace = run.recorder.trace()
        users = _users(run.workload.base_model, flow, ends)
        own_bytes, ties = _state_by_unit(run, users, len(ends) + 1, recipe.staleness in ("stash", "predict"))
    by_place = {(section.phase, section.place): section for section in trace.sections}
    update_seconds = _cost(by_place["optimizer", ""], trace, device).seconds
    all_state_bytes = sum(own_bytes) + sum(tie.state_bytes for tie in ties)
    units = []
    for number, end in enumerate([*ends, _End(flow.parts[-1], None, len(flow.parts))]):
        is_last = number == len(ends)
        forward = _cost(by_place.get(("forward", str(number) if number else "")), trace, device)
        backward = _cost(by_place.get(("backward", "" if is_last else str(number))), trace, device)
        cut_bytes = 0 if is_last else flow.message_bytes(end.next_part, "forward")
        cut_bytes += output_bytes[end.last] if end.opens else 0
        used_bytes = own_bytes[number] + sum(tie.state_bytes for tie in ties if number in tie.units)
        trained = [weight for weight, places in users.items() if number in places and weight.requires_grad]
        unit = Unit(
            last=end.last,
            opens=end.opens,
            forward_seconds=forward.seconds,
            backward_seconds=backward.seconds + _accumulating_seconds(trained, device) * (recipe.grad_accum > 1),
            kept_bytes=forward.kept_bytes,
            rise_bytes=max(forward.rise_bytes - forward.kept_bytes, backward.rise_bytes),
            state_bytes=own_bytes[number],
            update_seconds=update_seconds * used_bytes / all_state_bytes,
            cut_bytes=cut_bytes,
            cut_seconds=message_seconds(cut_bytes, device, recipe) if cut_bytes else 0,
        )
        units.append(unit)
    return Graph(tuple(units), ties)


def _ends(model: torch.nn.Module, flow: Dataflow, may_open: bool) -> list[_End]:
    """Before and after each block, and after its attention."""
    ends: list[_End] = []
    for number, part in enumerate(flow.parts[:-1]):
        if may_open and number in flow.blocks and f"{module_name(part)}#2" not in flow.parts:
            children = (item for item in find_parts(model, [part]).items() if item[1].startswith(f"{part}."))
            attentions = [name for child, name in children if "Attention" in type(child).__name__]
            ends += [_End(name, part, number) for name in attentions[:1]]
        if number in flow.blocks or number + 1 == flow.blocks[0]:
            ends.append(_End(part, None, number + 1))
    return ends


def _mark_units(run: SimulatedJob, names: list[str]) -> dict[str, int]:
    """A unit's backward begins when the gradient of its output is ready. The result fills in as the step runs."""
    recorder = run.recorder
    output_bytes: dict[str, int] = {}

    def call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output, number = forward(*args, **kwargs), len(output_bytes)
        if recorder.sites.phase == "forward" and number < len(names) and module_name(names[number]) == name:
            hidden = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
            output_bytes[names[number]] = hidden.nbytes
            recorder.mark(str(number + 1))
            if hidden.grad_fn is not None:
                hidden.grad_fn.register_prehook(lambda _: recorder.mark(str(number)))
        return output

    for name in dict.fromkeys(map(module_name, names)):
        intercept(run.workload.base_model.get_submodule(name), functools.partial(call, name))
    return output_bytes


def _cost(section: Section | None, trace: Trace, device: Device) -> _Cost:
    if section is None or device.speed is None:
        return _Cost(0, 0, 0.0)
    return _Cost(*trace.kept_and_rise_bytes(section.events), section_seconds(section, trace, device.speed))


def _accumulating_seconds(weights: list[torch.Tensor], device: Device) -> float:
    """Later micro-batches add to gradients that the simulated one makes. On short inputs that rivals their backward."""
    sums = (Kernel("arithmetic", "", 3 * weight.nbytes, weight.numel()) for weight in weights)
    return sum(kernel_seconds(each, device.speed) for each in sums) if device.speed else 0.0


def _users(model: torch.nn.Module, flow: Dataflow, ends: list[_End]) -> dict[torch.Tensor, set[int]]:
    """The units that use each weight."""
    users: dict[torch.Tensor, set[int]] = {}
    for number, part in enumerate(flow.parts):
        unit = next((unit for unit, end in enumerate(ends) if end.next_part > number), len(ends))
        attention = ends[unit - 1].last if unit and ends[unit - 1].opens == part else None
        early = set(model.get_submodule(attention).parameters()) if attention else set()
        for weight in model.get_submodule(module_name(part)).parameters():
            users.setdefault(weight, set()).add(unit - (weight in early))
    return users


def _state_by_unit(
    run: SimulatedJob, users: dict[torch.Tensor, set[int]], count: int, has_spares: bool
) -> tuple[list[int], tuple[Tie, ...]]:
    """A trained weight comes with a gradient, the optimizer's state and perhaps a spare copy."""
    state, own_bytes, ties = run.step.optimizer.state, [0] * count, []
    for used, units in users.items():
        tensors = [value for value in state.get(used, {}).values() if isinstance(value, torch.Tensor)]
        on_card = 0 if "optimizer" in run.workload.recipe.offload else sum(tensor.nbytes for tensor in tensors)
        size_bytes = used.nbytes * (1 + (1 + has_spares) * used.requires_grad) + on_card
        if len(units) > 1:
            ties.append(Tie(size_bytes, frozenset(units)))
        else:
            own_bytes[min(units)] += size_bytes
    return own_bytes, tuple(ties)
