"""Changes to what is learned: what each would buy, and which to take where the user allows them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from memfit.core.errors import InputError, SimulationError
from memfit.core.job import Job, Recipe
from memfit.core.plan import Change, TradeOff
from memfit.planning.candidates import Candidate
from memfit.planning.knobs import CLEARLY_FASTER, Problem, Split
from memfit.planning.maximize import longest
from memfit.planning.meshes import MeshSearch
from memfit.planning.search import Search

Options = dict[str, Any]
_Search = TypeVar("_Search", Search, MeshSearch)

_LORA_RANK = 16


class _Prospect(NamedTuple):
    search: Any
    cost: float
    """Infinite if nothing fits."""
    least_load: float
    """Zero if something does."""


def _changes_to(job: Job, problem: Problem) -> Iterator[tuple[Change, Options]]:
    """From the mildest up. A shorter sequence is tried separately."""
    has_bf16 = not problem.device.emulates_bf16
    if job.precision == "fp32":
        yield "precision", {"precision": "amp-bf16" if has_bf16 else "amp-fp16"}
    if has_bf16 and job.precision not in ("bf16", "fp16"):
        yield "precision", {"precision": "bf16"}
    if job.optimizer in ("adam", "adamw") and job.lora is None:
        yield "adamw-8bit", {"optimizer": "adamw-8bit"}
    if job.lora is None:
        yield "lora", {"lora": _LORA_RANK}
    if job.quantize != "nf4":
        adapters = {} if job.lora else {"lora": _LORA_RANK}
        yield "nf4", adapters | {"quantize": "nf4"} | ({"no_upcast": True} if job.precision in ("bf16", "fp16") else {})


def take_allowed(search: _Search, allowed: tuple[Change, ...]) -> tuple[_Search, Options]:
    """A change is taken if the job needs it to fit, or is clearly faster with it."""
    offered = [options for change, options in _changes_to(search.problem.job, search.problem) if change in allowed]
    if not offered:
        return search, {}
    prospects: dict[str, _Prospect] = {}

    def prospect(changes: list[Options]) -> _Prospect:
        if (key := repr(_merged(changes))) not in prospects:
            prospects[key] = _prospect(search, _merged(changes))
        return prospects[key]

    def gains(more: list[Options], fewer: list[Options]) -> bool:
        new, old = prospect(more), prospect(fewer)
        return new.cost * CLEARLY_FASTER < old.cost or new.least_load < old.least_load

    taken: list[Options] = []
    for options in offered:
        if gains([*taken, options], taken):
            taken.append(options)
    for options in list(taken):  # A later change may have made an earlier one needless.
        if not gains(taken, others := [each for each in taken if each is not options]):
            taken = others
    return prospect(taken).search, _merged(taken)


def beside_a_winner(search: Search, recipe: Recipe) -> Iterator[TradeOff]:
    """Each change alone, with the winner's recipe. Offloading the optimizer's state would hide what they save of it."""
    offload = tuple(each for each in recipe.offload if each != "optimizer")
    recipe = dataclasses.replace(recipe, offload=offload, alloc_conf=search.problem.pinned.get("alloc_conf", ""))
    job = search.candidates.traits.job
    shorter: list[tuple[Change, Options]] = [("seq", {"seq": job.seq // 2})] if job.seq and job.seq > 1 else []
    before = search.candidates.sized(recipe)
    problem = dataclasses.replace(search.problem, pinned=_savers_of(recipe), libraries=())
    for change, options in (*_changes_to(job, problem), *shorter):
        changed = _search_with(problem, [(recipe.batch, recipe.grad_accum)], options)
        after = changed and changed.candidates.sized(Recipe(recipe.batch, recipe.grad_accum, **problem.pinned))
        if before and after:
            yield _trade_off((change,), options, before, after, makes_it_fit=False)


def ways_out(search: Search) -> Iterator[TradeOff]:
    """Nothing fits. Each change alone, then more and more of them together until something does."""
    job, before = search.candidates.traits.job, search.leanest()
    libraries = tuple(search.problem.added_libraries(before.recipe))  # The others did not help, and take time to try.
    problem = dataclasses.replace(search.problem, libraries=libraries, passed_over={})

    def tried(changes: tuple[Change, ...], options: Options) -> TradeOff | None:
        if (changed := _search_with(problem, search.splits, options)) is None:
            return None
        after = changed.leanest()
        fits = changed.candidates.load(after) <= 1 and changed.confirm_leanest().fits
        return _trade_off(changes, options, before, after, fits)

    found = list(filter(None, (tried((change,), options) for change, options in _changes_to(job, search.problem))))
    yield from found
    useful = [each for each in found if each.saved_bytes > 0]
    for count in range(2, len(useful) + 1) if not any(each.makes_it_fit for each in found) else ():
        changes = tuple(dict.fromkeys(each.changes[0] for each in useful[:count]))
        options = _merged([each.options for each in useful[:count]])
        if "lora" in options:  # The adapters' state is small in any case.
            options.pop("optimizer", None)
            changes = tuple(change for change in changes if change != "adamw-8bit")
        together = tried(changes, options)
        if together and (together.makes_it_fit or count == len(useful)):
            yield together
            break
    has_room = before.floor_bytes < search.candidates.budget_bytes
    shorter = longest(problem, search.splits[:1], at_most=job.seq) if job.seq and has_room else None
    if shorter and shorter.fits and (changed := _search_with(problem, search.splits, {"seq": shorter.seq})):
        yield _trade_off(("seq",), {"seq": shorter.seq}, before, changed.leanest(), makes_it_fit=True)


def _prospect(search: Search | MeshSearch, options: Options) -> _Prospect:
    try:
        changed = search.with_job(**options) if options else search
    except (InputError, SimulationError):
        return _Prospect(search, math.inf, math.inf)
    if ranked := changed.ranked():
        return _Prospect(changed, ranked[0].cost, 0)
    return _Prospect(changed, math.inf, changed.least_load())


def _search_with(problem: Problem, splits: list[Split], options: Options) -> Search | None:
    try:
        return Search(problem.with_job(**options), splits)
    except (InputError, SimulationError):  # It does not suit this model, or the rest of the job.
        return None


def _savers_of(recipe: Recipe) -> Options:
    """Without the optimizer's implementation, which a changed job may not have."""
    left_out = "batch", "grad_accum", "optimizer_impl"
    return {name: value for name, value in vars(recipe).items() if value and name not in left_out}


def _merged(changes: list[Options]) -> Options:
    return {name: value for options in changes for name, value in options.items()}


def _trade_off(
    changes: tuple[Change, ...], options: Options, before: Candidate, after: Candidate, makes_it_fit: bool
) -> TradeOff:
    return TradeOff(
        changes, options, before.peak_bytes - after.peak_bytes, before.seconds / after.seconds, makes_it_fit
    )
