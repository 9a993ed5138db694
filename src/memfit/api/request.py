"""Read a verb's arguments, and refuse at once whatever can be refused without torch."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby, pairwise, product
from typing import Any

from memfit.core.catalogue import find_device
from memfit.core.data import Data
from memfit.core.device import Device, Links
from memfit.core.errors import InputError, suggest
from memfit.core.job import (
    DEFAULT_LENGTHS,
    MESH_OPTIONS,
    STRATEGIES,
    STRATEGY_OF_OPTION,
    SWEPT_OPTIONS,
    Job,
    Recipe,
    reconcile,
)
from memfit.core.limits import MAX_SIZES, check_at_most, check_config, check_tokens
from memfit.core.options import flag_name, option_names, read_values, split_list
from memfit.core.plan import Plan, load_plan
from memfit.core.units import KIB
from memfit.models.mesh import check_mesh
from memfit.models.sources import ModelSource, find_model, preset_named
from memfit.process.lazy import lazy_imports
from memfit.process.worker import call_simulator

with lazy_imports():
    from memfit.scripts.plans import check_source
    from memfit.training.assembly import size_job

Model = str | os.PathLike[str]
Devices = str | Device | Sequence[str | Device] | None
Size = str | int | None
_Find = Callable[[str, str | None], ModelSource]

JOB_OPTIONS, RECIPE_OPTIONS, DATA_OPTIONS, LINK_OPTIONS = map(option_names, (Job, Recipe, Data, Links))


def check_names(options: dict[str, Any], valid: list[str]) -> None:
    for name in options.keys() - set(valid):
        raise InputError(f"There is no option {name!r}. {suggest(name, valid)}")


def given(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """An absent flag arrives as None, False or nothing."""
    values = {name: options.get(name) for name in names}
    return {name: value for name, value in values.items() if value is not None and value is not False and value != ()}


def read_devices(
    names: Devices, memory: Size, host_memory: Size, links: dict[str, Any] | None = None, margin: Size = None
) -> list[Device]:
    """`--device`, which may list several GPUs, and the flags that change them."""
    several = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    listed: list[Any] = list(several) if isinstance(several, Sequence) and several else [several or None]
    if len(listed) > 1 and memory is not None:
        raise InputError("--memory would make these devices alike. Give it with one --device.")
    found = (find_device(name, memory, host_memory, given(links or {}, LINK_OPTIONS), margin) for name in listed)
    return list({device.name: device for device in found}.values())


@dataclass(frozen=True)
class Request:
    """One job as it was asked for. Its defaults are filled in later, by `resolve` in the worker."""

    source: ModelSource
    job: Job
    recipe: Recipe
    data: Data
    plan: Plan | None = None
    notes: tuple[str, ...] = ()
    """What was learned from the data, once the job has been sized by it."""

    @staticmethod
    def read(model: Model | Plan | None, options: dict[str, Any], find: _Find = find_model) -> "Request":
        options = {name: value for name, value in options.items() if value is not None}
        plan = options.pop("plan", None)
        if not isinstance(model, str | os.PathLike | Plan | None):
            raise InputError(f"The model is a hub id, a folder or a preset's name, not a {type(model).__name__}.")
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *DATA_OPTIONS])
        for name in SWEPT_OPTIONS:
            if _as_list(name, options.get(name)):
                raise InputError(f"{flag_name(name)} takes one value here. `memfit estimate` compares several.")
        if isinstance(model, Plan):
            return _from_plan(model, None, options, find)
        if plan is not None:
            return _from_plan(load_plan(plan), model, options, find)
        if model is None:
            raise InputError("Name a MODEL: a hub id, a folder or a preset (`memfit models`). Or give --plan FILE.")
        return _from_flags(os.fspath(model), options, find)

    @property
    def warnings(self) -> tuple[str, ...]:
        had_partition = self.plan and self.plan.recipe.partition
        is_new = had_partition and self.recipe.mesh.pipeline > 1 and not self.recipe.partition
        return ("The flags change the pipeline, so the plan's partition is not used.",) if is_new else ()

    def with_recipe(self, recipe: Recipe) -> "Request":
        return replace(self, recipe=recipe)

    def sized_by_data(self) -> "Request":
        """With the task and lengths of the worst batch that the data can make, if there is any."""
        if self.data.data is None or self.notes:
            return self
        data = self.data.resolved()  # The worker may have started in another folder.
        job, notes = call_simulator(size_job, data, self.job, self.source)
        return replace(self, job=job, notes=notes)


def _from_flags(name: str, options: dict[str, Any], find: _Find) -> Request:
    if "data" not in options and Data(**read_values(Data, options)) != Data():
        raise InputError("The flags for reading data need a data set. Add --data FILE.")
    options = (find_model(name).options if preset_named(name) else {}) | options
    job, recipe = Job(name, **read_values(Job, options)), Recipe(**read_values(Recipe, options))
    data = Data(**read_values(Data, options))
    check_tokens(*reconcile(job, recipe))
    source = find(name, job.revision)  # Last, since it may ask the hub.
    check_config(source.fields | job.set)
    check_mesh(source.fields | job.set, recipe, job.seq)
    return Request(source, replace(job, revision=source.commit or job.revision), recipe, data)


def _from_plan(plan: Plan, model: Model | None, options: dict[str, Any], find: _Find) -> Request:
    """Flags override the plan's fields. Another batch or layout keeps the global batch."""
    name = plan.job.model if model is None else os.fspath(model)
    flags = given(options, list(options))
    flags |= read_values(Job, flags) | read_values(Recipe, flags)
    planned = given(vars(plan.job) | vars(plan.recipe), [*JOB_OPTIONS, *RECIPE_OPTIONS])
    planned |= {"attention": "dense"} if plan.job.dense_attention else {}
    if "data" in flags:  # A default length must not truncate the data.
        planned = {key: value for key, value in planned.items() if DEFAULT_LENGTHS.get(key) != value}
        planned |= given(vars(plan.data), DATA_OPTIONS)
    if name != plan.job.model:
        planned.pop("revision", None)
    merged = _without_overruled(planned, flags) | flags | {"set": plan.job.set | flags.get("set", {})}
    keeps_total = "grad_accum" not in flags and flags.keys() & {
        "batch",
        "devices",
        "parallel",
        "replicas",
        *MESH_OPTIONS,
    }
    find_planned = functools.partial(_planned_source, plan.config if model is None else None, find)
    request = _from_flags(name, merged | ({"grad_accum": 1} if keeps_total else {}), find_planned)
    call_simulator(check_source, request.source, replace(plan.job, model=name), plan, list(flags))
    recipe = _with_total(request.recipe, plan.global_batch, "batch" in flags) if keeps_total else request.recipe
    if _is_split_alike(recipe, plan.recipe):
        recipe = replace(recipe, partition=plan.recipe.partition)
    return replace(request, recipe=recipe, plan=plan)


def _without_overruled(planned: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A plan's options, less those that belong to a strategy, a schedule or a mesh that the flags replace."""
    parallel = None if flags.get("devices") == 1 else flags.get("parallel", planned.get("parallel"))
    dropped = {name for name, owner in STRATEGY_OF_OPTION.items() if owner != parallel}
    dropped |= {"parallel"} if parallel is None else set()
    if schedule := flags.get("schedule"):
        dropped |= {"staleness"} if schedule != "async" else set()
        dropped |= {"partitioner"} if schedule == "interleaved" else set()
    strategy = STRATEGIES[parallel] if parallel else None
    dropped |= set() if strategy and strategy.takes_mesh else {*MESH_OPTIONS}
    kept = {name: value for name, value in planned.items() if name not in dropped}
    if "offload" in kept and not (strategy and strategy.shards_weights):
        kept["offload"] = tuple(each for each in kept["offload"] if each != "parameters")
    # The plan's axes shrink to what divides the devices that the flags leave.
    devices = (kept | flags).get("devices", 1)
    left = max(devices // math.prod(flags.get(name) or 1 for name in MESH_OPTIONS[:2]), 1)
    for name in (name for name in (*MESH_OPTIONS, "shard_group") if name in kept and name not in flags):
        kept[name] = math.gcd(kept[name], left)
        left //= kept[name] if name in MESH_OPTIONS[:2] else 1
    return kept


def _planned_source(config: dict[str, Any] | None, find: _Find, name: str, revision: str | None) -> ModelSource:
    """A plan from a live model has its config. Its name is then needed only for weights."""
    if config is None:
        return find(name, revision).without_checkpointing()
    try:
        return replace(find(name, revision), fields=config)
    except InputError:
        return ModelSource(config)


def _is_split_alike(recipe: Recipe, planned: Recipe) -> bool:
    if (recipe.mesh.pipeline, recipe.partitioner) != (planned.mesh.pipeline, planned.partitioner):
        return False
    # Any partition runs under any other schedule, but `interleaved` names a way to split.
    return recipe.schedule != "interleaved" or planned.schedule == "interleaved"


def _with_total(recipe: Recipe, global_batch: int, keeps_batch: bool) -> Recipe:
    """More copies of the model may need a smaller micro-batch than the plan's."""
    if not keeps_batch and global_batch % recipe.copies == 0:
        recipe = replace(recipe, batch=math.gcd(recipe.batch, global_batch // recipe.copies))
    if global_batch % (recipe.batch * recipe.copies):
        ranks = "devices" if recipe.copies == recipe.devices else "data-parallel ranks"
        on_each = f" on each of {recipe.copies} {ranks}" * (recipe.copies > 1)
        raise InputError(
            f"--batch {recipe.batch}{on_each} does not divide the plan's global batch of {global_batch}. "
            "To change that too, add --grad-accum."
        )
    return replace(recipe, grad_accum=global_batch // (recipe.batch * recipe.copies))


@dataclass(frozen=True)
class Sweep:
    """The jobs of `estimate` and `measure`, which take lists of batches, sequence lengths and kinds of attention."""

    requests: tuple[Request, ...]
    is_list: bool
    any_padding: bool
    """Batches may come with padding or without, so the worse of the two counts."""

    @classmethod
    def read(cls, model: Model | Plan | None, options: dict[str, Any]) -> "Sweep":
        lists = {name: values for name in SWEPT_OPTIONS if (values := _as_list(name, options.get(name)))}
        check_at_most("The number of jobs in the sweep", math.prod(map(len, lists.values())), MAX_SIZES)
        choices = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
        find = functools.cache(find_model)  # The hub is asked once, so all the jobs have one commit.
        requests = tuple(Request.read(model, options | choice, find) for choice in choices)
        return cls(requests, bool(lists), options.get("padding") is None or options.get("data") is not None)

    @property
    def size(self) -> int:
        return len(self.requests)

    def sized_by_data(self) -> Iterator[Request]:
        """The data is read once for all the requests in a row that differ only in their recipe."""
        for _, (first, *others) in groupby(self.requests, key=lambda request: request.job):
            sized = first.sized_by_data()
            yield from (sized.with_recipe(each.recipe) for each in (first, *others))

    def labels(self) -> Iterator[str]:
        """What tells each job from the others, in order: `windowed-seq4096-batch8`."""
        jobs = [(str(r.recipe.attention), f"seq{r.job.seq}", f"batch{r.recipe.batch}") for r in self.requests]
        varies = [len(set(words)) > 1 for words in zip(*jobs, strict=True)]
        return ("-".join(compress(words, varies)) for words in jobs)


def _as_list(name: str, value: Any) -> list[Any]:
    """The items of an option that was given as a list. Nothing if it is a single value."""
    for left, right in pairwise(value.split(",") if isinstance(value, str) else ()):
        if _is_thousands_comma(name, left, right):
            joined, typed = f"{left}{right}".strip(), f"{left},{right}".strip()
            raise InputError(
                f"{flag_name(name)}: commas separate values, so {value!r} is unclear. Write {joined}, not {typed}."
            )
    items = split_list(value)
    is_single = items == [value.strip()] if isinstance(value, str) else not isinstance(value, Iterable)
    return [] if is_single else items


def _is_thousands_comma(name: str, left: str, right: str) -> bool:
    """`16,384` is one sequence length to most people, and `256,512` is two. Batches are often as small as 16."""
    if not re.fullmatch(r"\s*[0-9]{1,3},[0-9]{3}\s*", f"{left},{right}"):
        return False
    if right[0] == "0" or name != "seq":
        return right[0] == "0"
    are_powers_of_two = int(left).bit_count() == int(right).bit_count() == 1
    return int(left) < 8 or (int(left + right) % KIB == 0 and not are_powers_of_two)
