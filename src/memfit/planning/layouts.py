"""Every way to lay a job out on its devices, with each split of the batch, and why the others cannot be used."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from memfit.core.errors import InputError
from memfit.core.job import LAYOUT_OPTIONS, MESH_OPTIONS, STRATEGIES, Recipe, reconcile
from memfit.core.limits import check_tokens
from memfit.core.packages import DEEPSPEED
from memfit.core.plan import Loss, LostLayout, can_train
from memfit.models.mesh import check_mesh
from memfit.planning.arithmetic import Figures, figures_of
from memfit.planning.knobs import Batches, Problem, Setting, Split, divisors
from memfit.planning.outline import Survey

UNTRAINABLE_HANDICAP = 1.1
"""How much faster a layout must be to win if `memfit train` cannot run it."""
MOST_STAGES = 16
"""Each stage is simulated, so a longer pipeline is planned only when it is asked for."""
_AXIS_HANDICAP, _FLAG_HANDICAP = 1.02, 1.002
_MOST_STAGES_TO_MIX = 4  # Past that, the search for a mixed partition takes longer than the simulations.


@dataclass(frozen=True, eq=False)
class Layout:
    recipe: Recipe
    """With the batch, the accumulation and what the user fixed, and no other savers."""
    figures: Figures
    handicap: float
    """Of two layouts that are about as fast, the simpler wins."""

    @property
    def setting(self) -> Setting:
        return setting_of(self.recipe)

    @property
    def split(self) -> Split:
        return self.recipe.batch, self.recipe.grad_accum

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(getattr(self.recipe, name) or 1 for name in MESH_OPTIONS)

    @property
    def is_too_large(self) -> bool:
        return bool(self.figures.lacking_bytes or self.figures.lacking_host_bytes)

    @property
    def is_pipeline(self) -> bool:
        return self.recipe.mesh.pipeline > 1


def setting_of(recipe: Recipe) -> Setting:
    return {name: getattr(recipe, name) for name in LAYOUT_OPTIONS if getattr(recipe, name)}


def layouts_of(problem: Problem, batches: Batches, survey: Survey) -> tuple[list[Layout], list[LostLayout]]:
    """Those that agree with what the user fixed: the ones that may work, and the ones that cannot."""
    layouts: dict[Recipe, Layout] = {}
    lost = []
    may_offload = "optimizer" in problem.pinned.get("offload", ["optimizer"]) and problem.device.backend != "cpu"
    for whole in dict.fromkeys(_recipes(problem, survey)):
        if obstacle := _obstacle(problem, whole, batches, survey):
            lost.append(LostLayout(setting_of(whole), *obstacle))
            continue
        splits = batches.splits(whole.copies)
        for batch, grad_accum in splits[-1:] if survey.traits.has_batch_norm else splits:
            syncs = whole.sync_each_batch and grad_accum > 1
            recipe = dataclasses.replace(whole, batch=batch, grad_accum=grad_accum, sync_each_batch=syncs)
            try:
                check_tokens(survey.traits.job, recipe)
            except InputError as refusal:
                lost.append(LostLayout(setting_of(whole), "refused", str(refusal)))
                continue
            if setting_of(recipe) == problem.ruled_out:
                continue
            figures = figures_of(survey, recipe, problem.device, may_offload and whole.mesh.pipeline == 1)
            layouts[recipe] = Layout(recipe, figures, handicap(problem, recipe))
            if whole.mesh.pipeline > 1:  # Its own search tries the larger micro-batches.
                break
    return list(layouts.values()), lost


def handicap(problem: Problem, recipe: Recipe) -> float:
    added = {name for name, value in setting_of(recipe).items() if problem.pinned.get(name) != value}
    axes = len(added.intersection(MESH_OPTIONS)) + ("parallel" in added and recipe.mesh.pipeline > 1)
    flags = len(added - {"parallel", "sync_each_batch"}) + (recipe.parallel != "ddp")
    is_excused = can_train(recipe) or not can_train(Recipe(**problem.pinned))
    return _AXIS_HANDICAP**axes * _FLAG_HANDICAP**flags * (1 if is_excused else UNTRAINABLE_HANDICAP)


def _recipes(problem: Problem, survey: Survey) -> Iterator[Recipe]:
    for setting in _settings(problem, survey):
        try:
            yield Recipe(1, **setting | problem.pinned)
        except InputError:  # It contradicts what the user fixed.
            continue


def _settings(problem: Problem, survey: Survey) -> Iterator[Setting]:
    devices, pinned = problem.pinned["devices"], problem.pinned
    sizes = divisors(devices)
    has_tokens = survey.traits.job.seq is not None
    choices = sizes, sizes if has_tokens else [1], sizes if survey.expert_share else [1]
    axes = [[pinned[name] or 1] if name in pinned else each for name, each in zip(MESH_OPTIONS, choices, strict=True)]
    for name, strategy in STRATEGIES.items():
        if pinned.get("parallel", name) != name or name not in (problem.bounds.strategies or [name]):
            continue
        if strategy.search:
            for stages in sizes[1:]:
                replicas = {"replicas": devices // stages} if stages < devices else {}
                partitioner = {"partitioner": "contiguous"} if stages > _MOST_STAGES_TO_MIX else {}
                yield {"parallel": name} | replicas | partitioner
            continue
        for mesh in product(*axes) if strategy.takes_mesh else [(1, 1, 1)]:
            copies, rest = divmod(devices, math.prod(mesh[:2]))
            variants = [] if rest else list(strategy.variants(copies, problem.device.links.node_devices, True))
            for variant in variants or [{}] * ("parallel" in pinned):
                groups = [None, *divisors(copies)[1:-1]] if "shard_group" in variant else [None]
                on_mesh = {"parallel": name} | variant | dict(zip(MESH_OPTIONS, mesh, strict=True))
                yield from (on_mesh | {"shard_group": group} for group in groups)


def _obstacle(problem: Problem, recipe: Recipe, batches: Batches, survey: Survey) -> tuple[Loss, str] | None:
    package, is_asked = DEEPSPEED.get(str(recipe.parallel)), not can_train(Recipe(**problem.pinned))
    if not (can_train(recipe) or is_asked or problem.bounds.may_only_predict):
        return "refused", "`memfit train` cannot run it."
    if package and not is_asked and not problem.bounds.may_use_deepspeed:
        return "not-tried", "--libraries leaves out deepspeed."
    if package and not package.is_installed:
        return "not-installed", f"memfit simulates only what is installed. To try it, run `{package.install_command}`."
    if survey.traits.has_batch_norm and recipe.copies < recipe.devices:
        return "refused", "It would change the batch that the model's batch norms see."
    try:
        reconcile(survey.traits.job, recipe)
    except InputError as refusal:
        return "refused", str(refusal)
    try:
        check_mesh(problem.source.fields | problem.job.set, recipe, survey.traits.job.seq)
        batches.splits(recipe.copies)
    except InputError as refusal:
        return "does-not-divide", str(refusal)
    return None
