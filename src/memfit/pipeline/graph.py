"""Learn the graph that the partitioners cut, from simulations of the whole model.

`trace_dataflow` follows every tensor through one forward pass, to learn which outputs feed which later parts.
`measure_graph` then takes a step, for the time and memory between each two places where a cut may lie.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from memfit.core.device import Device, Kernel
from memfit.core.errors import InputError
from memfit.core.job import LAYOUT_OPTIONS, Job, Recipe
from memfit.core.partition import Crossing, module_name
from memfit.core.trace import Section, Trace
from memfit.estimation.estimator import SimulatedJob, simulating
from memfit.estimation.timing import kernel_seconds, section_seconds
from memfit.models.sources import ModelSource
from memfit.parallel.internals import TorchDispatchMode, tree_flatten, tree_leaves, tree_unflatten
from memfit.parallel.shards import repeated_blocks
from memfit.pipeline.channel import Form, Place, forms_in, message_seconds
from memfit.pipeline.partitioners import Graph, Tie, Unit
from memfit.pipeline.parts import find_parts, intercept, name_of_call
from memfit.savers.checkpointing import switch_off
from memfit.simulator.device import unrecorded
from memfit.simulator.internals import storage_key
from memfit.training.step import forward_context, model_output

_Source = tuple[int, int]
"""A part's number, and one leaf of what it returned."""
_INNER = -1  # In place of a leaf's number: something that a part computed, and did not return.


@dataclass(frozen=True)
class Dataflow:
    parts: list[str]
    blocks: list[int]
    """The numbers of the parts that are blocks."""
    outputs: list[Any]
    needs: list[set[_Source]]
    """For each part, and then for the loss."""

    def crossing(self, start: int) -> dict[Place, Form]:
        """What a cut before that part must carry."""
        places = sorted({place for needs in self.needs[start:] for place in needs if place[0] < start})
        return {(self.parts[part], leaf): tree_leaves(self.outputs[part])[leaf] for part, leaf in places}

    def message_bytes(self, start: int, phase: str) -> int:
        forms = self.crossing(start).values()
        return sum(form.size_bytes for form in forms if phase == "forward" or form.needs_gradient)

    def sends(self, start: int) -> tuple[Crossing, ...]:
        return tuple(
            Crossing(part, leaf, form.shape, str(form.dtype).removeprefix("torch."), form.needs_gradient)
            for (part, leaf), form in self.crossing(start).items()
        )


def trace_dataflow(
    source: ModelSource, job: Job, recipe: Recipe, device: Device, opened: Collection[str] = (), trains: bool = True
) -> Dataflow:
    """Savers other than attention's leave the dataflow as it is, and would hide some of it."""
    plain = Recipe(recipe.batch, attention=recipe.attention, devices=2, parallel="pipeline")
    with simulating(source, job, plain, device) as run, unrecorded(), torch.set_grad_enabled(trains):
        workload, where = run.workload, run.step.device
        model, job, plain = workload.model, workload.job, workload.recipe
        switch_off(model)
        if recipe.checkpointing and trains:  # As checkpointing does, so that frozen embeddings pass gradients on.
            workload.base_model.enable_input_require_grads()
        model.train(trains)
        with torch.device("cpu"):
            batch = workload.load_batches(where)[0]
            with forward_context(job, plain, where):
                flow = _follow(workload.base_model, lambda: model_output(model, batch, job, plain).loss, opened)
    if not (flow.blocks or opened):
        name = type(workload.base_model).__name__
        raise InputError(f"{name} has no repeated blocks to split into stages. Use --parallel ddp or fsdp.")
    return flow


def _follow(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], opened: Collection[str] = ()) -> Dataflow:
    """It keeps every tensor, and spoils the model, so it is for a simulated one."""
    parts, blocks = find_parts(model, opened), set(repeated_blocks(model))
    follower = _Follower(type(model).__name__, parts)
    if max(Counter(weight for block in blocks for weight in block.parameters()).values(), default=0) > 1:
        raise follower.refusal("two of its blocks share a weight")
    for module in parts:
        intercept(module, functools.partial(follower.call, module))
    with follower:
        follower.needs.append(set(follower.sources(loss_of())))
    if leaking := [part for needs in follower.needs for part, leaf in needs if leaf == _INNER]:
        raise follower.refusal(
            f"something that {follower.names[leaking[0]]} computes, and does not return, is used later. For a "
            "router's balancing loss, --set output_router_logits=false trains without it"
        )
    numbers = [number for number, module in enumerate(follower.called) if module in blocks]
    for part, parts_run in follower.changed:
        if parts_run <= max(numbers, default=0):
            raise follower.refusal(f"it changes the output of {follower.names[part]} in place")
    return Dataflow(follower.names, numbers, follower.outputs, follower.needs)


class _Follower(TorchDispatchMode):
    def __init__(self, architecture: str, parts: dict[torch.nn.Module, str]) -> None:
        super().__init__()
        self.called: list[torch.nn.Module] = []
        self.names: list[str] = []
        self.outputs: list[Any] = []
        self.needs: list[set[_Source]] = []
        self.changed: list[tuple[int, int]] = []
        """Parts whose output was changed in place, each with the number of parts that had run by then."""
        self._returned: dict[int, int] = {}
        self._architecture, self._parts = architecture, parts
        self._running: torch.nn.Module | None = None
        self._sources: dict[int, frozenset[_Source]] = {}
        self._kept: list[torch.Tensor] = []  # So that no storage's key is used twice.
        self._owners: dict[int, list[torch.nn.Module]] = {}
        for module in parts:
            for weight in module.parameters():
                self._owners.setdefault(storage_key(weight), []).append(module)

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"A pipeline cannot split {self._architecture} exactly: {reason}. --parallel fsdp needs no split."
        )

    def sources(self, tensor: torch.Tensor) -> frozenset[_Source]:
        return self._sources.get(storage_key(tensor), frozenset())

    def call(self, module: torch.nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None:
            return run(*args, **kwargs)
        number, repeats = len(self.called), self.called.count(module)
        self.called.append(module)
        self.names.append(name_of_call(self._parts[module], repeats + 1))
        self.needs.append(set())
        self._running = module
        leaves, structure = tree_flatten(run(*args, **kwargs))
        # Copies, to tell an input that is handed on from the same input where it is used again.
        leaves = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._running = None
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                self._sources[storage_key(leaf)] = frozenset({(number, place)})
                self._returned[storage_key(leaf)] = number
        self.outputs.append(forms_in(output := tree_unflatten(leaves, structure)))
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.__name__.partition(".")[0]
        inputs = [] if name.endswith("_like") or name.startswith("new_") else _tensors((args, kwargs))
        read = frozenset().union(*map(self.sources, inputs))
        owners = [self._owners[key] for key in map(storage_key, inputs) if key in self._owners]
        for modules in owners:
            if self._running not in modules:
                raise self.refusal(f"a weight of {self._parts[modules[0]]} is used outside it")
        if self._running is not None:
            number = len(self.called) - 1
            self.needs[number] |= {place for place in read if place[0] != number}
            read = frozenset({(number, _INNER)} if read or owners else ())
        elif name.endswith("_") and inputs and storage_key(inputs[0]) in self._returned:
            self.changed.append((self._returned[storage_key(inputs[0])], len(self.called)))
        given = set(map(storage_key, inputs))
        for tensor in _tensors(result):
            if (key := storage_key(tensor)) not in given or (name.endswith("_") and key not in self._owners):
                self._sources[key] = read | self._sources.get(key, frozenset())
                self._kept.append(tensor)
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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
