"""Read a verb's arguments, and refuse at once whatever can be refused without torch."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from memfit.core.catalogue import find_device
from memfit.core.data import Data
from memfit.core.device import Device, Links
from memfit.core.errors import InputError, suggest
from memfit.core.job import SWEPT_OPTIONS, Job, Recipe, reconcile, without_overruled
from memfit.core.limits import MAX_SIZES, check_at_most, check_config, check_tokens
from memfit.core.options import split_list
from memfit.core.plan import Plan, load_plan
from memfit.core.units import KIB
from memfit.models.sources import ModelSource, find_model, preset_named
from memfit.process.worker import call_simulator

Model = str | os.PathLike[str]


def option_names(schema: type) -> list[str]:
    return [field.name for field in dataclasses.fields(schema) if field.metadata]


JOB_OPTIONS, RECIPE_OPTIONS, DATA_OPTIONS = option_names(Job), option_names(Recipe), option_names(Data)
LINK_OPTIONS = option_names(Links)
_DEFAULT_LENGTHS = ("seq", 512), ("target_seq", 128)


def check_names(options: dict[str, Any], valid: list[str]) -> None:
    for name in options.keys() - set(valid):
        raise InputError(f"There is no option {name!r}. {suggest(name, valid)}")


def given(options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """An absent flag arrives as None, False or nothing."""
    values = {name: options.get(name) for name in names}
    return {name: value for name, value in values.items() if value is not None and value is not False and value != ()}


@dataclass(frozen=True)
class Request:
    source: ModelSource
    job: Job
    recipes: tuple[Recipe, ...]
    """One for each batch size."""
    is_sweep: bool
    data: Data = dataclasses.field(default_factory=Data)
    findings: tuple[str, ...] = ()
    """What was learned from the data, once the job has been sized by it."""
    plan: Plan | None = None

    @classmethod
    def read(cls, model: Model | Plan | None, options: dict[str, Any]) -> "Request":
        options = dict(options)
        plan = options.pop("plan", None)
        if isinstance(model, Plan):
            return cls._of_plan(model, None, options)
        if plan is not None:
            return cls._of_plan(load_plan(plan), model, options)
        if model is None:
            raise InputError("Name a MODEL: a hub id, a folder or a preset (`memfit models`). Or give --plan FILE.")
        return cls._of_model(model, options)

    @classmethod
    def _of_plan(cls, plan: Plan, model: Model | None, options: dict[str, Any]) -> "Request":
        """Flags override the plan's fields. Another batch or layout keeps the global batch."""
        name = plan.job.model if model is None else os.fspath(model)
        flags = given(options, list(options))
        revision = flags.get("revision") or (plan.job.revision if name == plan.job.model else None)
        source = _source_of(plan, name, revision, is_named=model is not None)
        planned = given(vars(plan.job) | vars(plan.recipe), [*JOB_OPTIONS, *RECIPE_OPTIONS])
        planned |= {"attention": "dense"} if plan.job.dense_attention else {}
        if "data" in flags:  # Lengths that nobody asked for must not cut it.
            planned = {name: value for name, value in planned.items() if (name, value) not in _DEFAULT_LENGTHS}
            planned |= given(vars(plan.data), DATA_OPTIONS)
        flags["set"] = plan.job.set | Job(name, set=flags.get("set", {})).set
        keeps_total = "grad_accum" not in flags and not flags.keys().isdisjoint(
            {"batch", "devices", "parallel", "replicas"}
        )
        planned = without_overruled(planned, flags) | {"revision": revision}
        request = cls._of_model(name, planned | flags | ({"grad_accum": 1} if keeps_total else {}), source)
        job = dataclasses.replace(plan.job, model=name)
        call_simulator("memfit.scripts.plans:check_source", source, job, plan, list(flags))
        recipes = tuple(_with_total(each, plan.global_batch) if keeps_total else each for each in request.recipes)
        if _is_cut_alike(recipes[0], plan.recipe):
            recipes = tuple(dataclasses.replace(each, partition=plan.recipe.partition) for each in recipes)
        return dataclasses.replace(request, recipes=recipes, plan=plan)

    @classmethod
    def _of_model(cls, model: Model, options: dict[str, Any], source: ModelSource | None = None) -> "Request":
        if not isinstance(model, (str, os.PathLike)):
            raise InputError(f"The model is a hub id, a folder or a preset's name, not a {type(model).__name__}.")
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS, *DATA_OPTIONS])
        options = {name: value for name, value in options.items() if value is not None}
        if (
            "data" not in options
            and Data(**{name: options[name] for name in DATA_OPTIONS if name in options}) != Data()
        ):
            raise InputError("The flags for reading data need some. Add --data FILE.")
        preset = preset_named(os.fspath(model))
        options = (find_model(os.fspath(model)).options if preset else {}) | options
        data = Data(**{name: options[name] for name in DATA_OPTIONS if name in options})
        job = Job(os.fspath(model), **{name: options[name] for name in JOB_OPTIONS if name in options})
        recipe_options = {name: options[name] for name in RECIPE_OPTIONS if name in options}
        batch = recipe_options.pop("batch", Recipe.batch)
        sizes = split_list(batch) or [batch]
        if isinstance(batch, str) and re.search(r",0\d\d\b", batch):
            raise InputError(f"--batch: commas separate sizes, so {batch!r} is unclear. Write 1024, not 1,024.")
        check_at_most("The number of batch sizes", len(sizes), MAX_SIZES)
        recipes = tuple(Recipe(batch=size, **recipe_options) for size in sizes)
        for recipe in recipes:
            check_tokens(*reconcile(job, recipe))
        source = source or find_model(job.model, job.revision)
        job = dataclasses.replace(job, revision=source.commit or job.revision)
        check_config(source.fields | job.set)
        return cls(source, job, recipes, is_sweep=len(sizes) > 1 or isinstance(batch, (list, tuple, range)), data=data)

    @property
    def warnings(self) -> tuple[str, ...]:
        recipe = self.recipes[0]
        is_cut_anew = (
            self.plan and self.plan.recipe.partition and recipe.parallel == "pipeline" and not recipe.partition
        )
        return ("The flags change the pipeline, so the plan's partition is not used.",) if is_cut_anew else ()

    def sized_by_data(self) -> "Request":
        """With the task and lengths of the worst batch that the data can make, if there is any."""
        if self.data.data is None or self.findings:
            return self
        data = self.data.resolved()  # The worker may have started in another folder.
        job, findings = call_simulator("memfit.training.assembly:size_job", data, self.job, self.source)
        return dataclasses.replace(self, job=job, findings=findings)


def _source_of(plan: Plan, name: str, revision: str | None, is_named: bool) -> ModelSource:
    """A plan from a live model has its config. Its name is then needed only for weights."""
    if plan.config is None or is_named:
        return find_model(name, revision).without_checkpointing()
    try:
        return dataclasses.replace(find_model(name, revision), fields=plan.config)
    except InputError:
        return ModelSource(plan.config)


def _is_cut_alike(recipe: Recipe, planned: Recipe) -> bool:
    def cut(each: Recipe) -> tuple[Any, ...]:
        return each.parallel, each.devices // each.copies, each.partitioner

    # Any partition runs under any other schedule, but `interleaved` names a way to cut.
    return cut(recipe) == cut(planned) and (recipe.schedule != "interleaved" or planned.schedule == "interleaved")


def _with_total(recipe: Recipe, global_batch: int) -> Recipe:
    if global_batch % (recipe.batch * recipe.copies):
        on_each = f" on each of {recipe.copies} devices" * (recipe.copies > 1)
        raise InputError(
            f"--batch {recipe.batch}{on_each} does not divide the plan's global batch of {global_batch}. "
            "To change that too, add --grad-accum."
        )
    return dataclasses.replace(recipe, grad_accum=global_batch // (recipe.batch * recipe.copies))


# JOINED: Read `--device`, which may list several cards, and the flags that change them.

Devices = str | Device | Sequence[str | Device] | None
Size = str | int | None


def read_devices(
    names: Devices, memory: Size, host_memory: Size, links: dict[str, Any] | None = None, margin: Size = None
) -> list[Device]:
    several = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    listed: list[Any] = list(several) if isinstance(several, Sequence) and several else [several or None]
    if len(listed) > 1 and memory is not None:
        raise InputError("--memory would make these devices alike. Give it with one --device.")
    found = (find_device(name, memory, host_memory, given(links or {}, LINK_OPTIONS), margin) for name in listed)
    return list({device.name: device for device in found}.values())


# JOINED: Read the lists of batches, lengths and kinds of attention that `estimate` and `measure` take.


@dataclass(frozen=True)
class Sweep:
    requests: tuple[Request, ...]
    """One for each kind of attention and length, with all the batches."""
    is_list: bool
    any_padding: bool
    """Batches may come with padding or without, so the worse of the two counts."""

    @classmethod
    def read(cls, model: Model | Plan | None, options: dict[str, Any]) -> "Sweep":
        attention, seq, batch = (options.get(name) for name in SWEPT_OPTIONS)
        _check_commas(seq)
        attentions, lengths, batches = (split_list(value) or [value] for value in (attention, seq, batch))
        check_at_most("The number of jobs in the sweep", len(attentions) * len(lengths) * len(batches), MAX_SIZES)
        choices = ({"attention": kind, "seq": length} for kind, length in product(attentions, lengths))
        requests = tuple(Request.read(model, options | choice) for choice in choices)
        is_list = any(isinstance(value, (list, tuple, range)) for value in (attention, seq))
        any_padding = options.get("padding") is None or options.get("data") is not None
        return cls(requests, is_list or len(requests) > 1 or requests[0].is_sweep, any_padding)

    @property
    def size(self) -> int:
        return sum(len(request.recipes) for request in self.requests)

    def labels(self) -> Iterator[str]:
        """What tells each job from the others, in order: `windowed-seq4096-batch8`."""
        jobs = [(each.attention, request.job.seq, each.batch) for request in self.requests for each in request.recipes]
        varies = [len(set(values)) > 1 for values in zip(*jobs, strict=True)]
        for attention, seq, batch in jobs:
            words = str(attention), f"seq{seq}", f"batch{batch}"
            yield "-".join(word for word, is_telling in zip(words, varies, strict=True) if is_telling)


def _check_commas(seq: Any) -> None:
    """`16,384` is one length to most people, and `256,512` is two."""
    for left, right in pairwise(seq.split(",") if isinstance(seq, str) else ()):
        if re.fullmatch(r"\s*[0-9]{1,3},[0-9]{3}\s*", f"{left},{right}"):
            are_sizes = int(left).bit_count() == int(right).bit_count() == 1
            if right[0] == "0" or int(left) < 8 or (int(left + right) % KIB == 0 and not are_sizes):
                raise InputError(f"--seq: commas separate lengths, so {seq!r} is unclear. Write 16384, not 16,384.")
