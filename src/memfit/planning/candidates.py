"""Size every combination of knobs for one job on one device, from as few probes as will do."""

import dataclasses
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.errors import InputError, MemfitError, SimulationError
from memfit.core.job import Recipe, reconcile
from memfit.core.limits import check_tokens
from memfit.core.options import chosen_blocks, naming_flag
from memfit.core.packages import check_packages
from memfit.core.plan import Library
from memfit.estimation.forecast import allowed_bytes, margin_bytes
from memfit.estimation.timing import saver_overhead
from memfit.planning.knobs import LIBRARIES, Problem, Setting, Split, Tier, attention_choices, combined, tiers
from memfit.planning.libraries import NO_GAIN, TOO_SMALL, suitable_libraries
from memfit.planning.outline import Outline, Probe, Traits
from memfit.process.lazy import lazy_imports

with lazy_imports():
    from memfit.planning.probes import probe

_PAGE_SHARE = 0.005
"""What rounding to blocks and pages adds on a card, at the least."""
_CHECKPOINTING = ("checkpointing", "checkpoint_mode", "checkpoint_blocks")
_CLEARLY_LEANER = 1.01
_FEW_TOKENS = 512  # With fewer, the weights take nearly all the memory and the time.
_LEAST_FLOPS_SHARE = 0.95
_UNTIMED = "not needed, and its speed is unknown, since some of its matmuls could not be counted"


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    peak_bytes: int
    floor_bytes: int
    resident_bytes: int
    host_bytes: int
    seconds: float
    cost: float
    """As `Problem.cost` gives it."""


class _Choice(NamedTuple):
    """One knob's setting, with the recipe in which it was probed."""

    setting: Setting
    recipe: Recipe
    outline: Outline


class Candidates:
    def __init__(self, problem: Problem, batch: int, grad_accum: int) -> None:
        """The sizes are those of a first probe, whose errors are the user's to see."""
        self.problem = problem
        device = problem.device.in_layout(Recipe(**problem.pinned))
        settings = AllocatorSettings.parse(problem.pinned.get("alloc_conf", ""))
        room_bytes = allowed_bytes(device, settings) - margin_bytes(device)
        self.budget_bytes = room_bytes if device.backend == "cpu" else int(room_bytes * (1 - _PAGE_SHARE))
        self.resident_budget_bytes = math.inf
        """What evaluation leaves for the weights and the optimizer's state."""
        self.must_chunk = False
        """Evaluation's whole logits have proved too large."""
        self.unseen_bytes_per_row = 0
        """What the user's own trainer holds beyond the probes."""
        self._outlines: dict[Recipe, Outline | MemfitError] = {}
        self.shortens = True
        recipe = _on_all_blocks(self._checked(Recipe(batch, grad_accum, **problem.pinned)))
        check_packages(problem.job, recipe, device, is_real=False)
        try:
            first = self._probe(recipe)
        except InputError:  # A few models cannot lose blocks.
            self.shortens = False
            first = self._probe(recipe)
        self._outlines[recipe] = first.outline
        self.traits: Traits = first.traits
        self.libraries = suitable_libraries(problem, self.traits)

    def rule_out(self, libraries: list[Library], reason: object) -> None:
        self.problem.passed_over.update(dict.fromkeys(libraries, f"tried, and could not be used. {reason}"))
        self.libraries = [name for name in self.libraries if name not in libraries]

    def load(self, candidate: Candidate) -> float:
        """The largest of its shares of the budgets."""
        host_budget_bytes = max(self.problem.device.host_room_bytes(candidate.recipe), 1)
        return max(
            candidate.peak_bytes / max(self.budget_bytes, 1),
            candidate.resident_bytes / max(self.resident_budget_bytes, 1),
            candidate.host_bytes / host_budget_bytes,
        )

    def at(self, batch: int, grad_accum: int, to_beat: float = math.inf, may_tile: bool = True) -> list[Candidate]:
        """The next tier is opened only while it may hold something better. Some of the result may not fit."""
        opened = Tier()
        for count, tier in enumerate(tiers(self.traits, self.problem, batch, grad_accum), 1):
            opened += tier if may_tile else tier.without("tiling", "tile_tokens")
            found = self._combinations((batch, grad_accum), opened)
            least_cost = min((each.cost for each in found), default=math.inf)
            best = min((each for each in found if self.load(each) <= 1), key=lambda each: each.cost, default=None)
            has_winner = best is not None and (best.cost == least_cost or self._is_settled(best, count))
            if has_winner or least_cost >= to_beat or (count > 1 and self._is_hopeless(found)):
                break
        return found

    def roughly(self, batch: int, grad_accum: int, to_beat: float) -> list[Candidate]:
        """Enough to compare layouts by: one saver of each kind, and only while the recipes before it do not fit."""
        first, *others = tiers(self.traits, self.problem, batch, grad_accum)
        last, opened = others[-1], Tier(({},), ({},), ({},))
        found = self._combinations((batch, grad_accum), opened)
        offloads = [Tier(updates=last.updates)] * self._is_hopeless(found)
        for tier in (*offloads, Tier(last.blocks[:1], first.losses[-1:]), Tier(last.blocks[1:2]), last):
            if any(self.load(each) <= 1 for each in found) or self.least_seconds(found) >= to_beat:
                break
            found = self._combinations((batch, grad_accum), opened := opened + tier)
            if self._is_hopeless(found):
                break
        return found

    def least_seconds(self, found: list[Candidate]) -> float:
        """No saver of activations makes them faster, or lowers their floor."""
        possible = [each for each in found if not self._is_hopeless([each])]
        return min(each.seconds for each in possible or found)

    def usable(self, split: Split, setting: Setting) -> Recipe | None:
        return next((each.recipe for each in self._usable(split, {}, [setting])), None)

    def leanest(self, batch: int, grad_accum: int) -> Candidate:
        last = tiers(self.traits, self.problem, batch, grad_accum)[-1]
        plain = Tier(({},), ({},), ({},))
        if self._is_hopeless(self._combinations((batch, grad_accum), plain + Tier(updates=last.updates))):
            last = last.without("tile_tokens")  # Tiles are slow to simulate, and cannot change this answer.
        offloading = dataclasses.replace(last, blocks=tuple(each for each in last.blocks if "offload" in each))
        found: list[Candidate] = []
        for tier in (offloading, last):  # Keeping activations on the card is leaner only for the host.
            found += self._combinations((batch, grad_accum), plain + tier, all_blocks=True)
            best = min(found, key=self._leanness)
            if "activations" in best.recipe.offload and best.peak_bytes >= self.load(best) * self.budget_bytes - 1:
                break
        return best

    def sized(self, recipe: Recipe) -> Candidate | None:
        whole = self._outline(_on_all_blocks(recipe))
        plain = self._outline(_without_checkpointing(recipe)) if recipe.checkpoint_blocks else whole
        if whole is None or plain is None:
            return None
        return self._candidate(recipe, whole.checkpointing(self._blocks(recipe), plain))

    def stranded_bytes(self, candidate: Candidate) -> int:
        """Fragmentation does not add up from knob to knob, so this takes a probe of the candidate's own."""
        if self.problem.device.backend == "cpu":
            return 0
        return self._probe(_on_all_blocks(candidate.recipe), replays=True).stranded_bytes

    def _leanness(self, candidate: Candidate) -> tuple[float, float]:
        handicap = _CLEARLY_LEANER ** len(self.problem.added_libraries(candidate.recipe))
        return self.load(candidate) * handicap, candidate.peak_bytes

    def _is_hopeless(self, found: list[Candidate]) -> bool:
        return all(
            each.floor_bytes > self.budget_bytes or each.resident_bytes > self.resident_budget_bytes for each in found
        )

    def _is_settled(self, best: Candidate, tiers_open: int) -> bool:
        """Offload and tiles beside checkpointing pay only where most blocks are recomputed anyway."""
        recomputes_most = 2 * len(self._blocks(best.recipe)) > self.traits.blocks and not best.recipe.checkpoint_mode
        return tiers_open > 2 or (tiers_open == 2 and not recomputes_most)

    def _combinations(self, split: Split, tier: Tier, all_blocks: bool = False) -> list[Candidate]:
        """Each attention kernel, with each of the tier's settings for the blocks, for the loss and for the update."""
        attentions = self._attentions(split)
        if not attentions:
            return []
        # The loss and the update lie outside the blocks, so they are probed only under the usual attention.
        usual = attentions[0]
        losses, updates = (
            self._usable(split, usual.setting, tier.losses),
            self._usable(split, usual.setting, tier.updates),
        )
        if self.must_chunk:
            losses = [loss for loss in losses if loss.recipe.defers_logits] or losses

        def combine(bases: list[_Choice], settings: Iterable[Setting], losses: list[_Choice]) -> Iterator[Candidate]:
            for base in bases if losses else ():
                for blocks, loss, update in product(self._usable(split, base.setting, settings), losses, updates):
                    if recipe := self._recipe(split, base.setting, blocks.setting, loss.setting, update.setting):
                        yield self._added_up(recipe, blocks, usual, (loss, update), all_blocks)

        own = _unbeaten(attentions)
        found = list(combine(own, tier.blocks, losses))
        if self._is_hopeless(found) or not self._libraries_may_gain(split[0], usual.outline):
            return found
        cce = [each._replace(setting=LIBRARIES["cce"]) for each in self._with("cce", split, usual, all_blocks)]
        has_flash = any(each.recipe.attention == "flash" for each in own)  # It is the same kernel.
        flash_attn = [] if has_flash else self._with("flash-attn", split, usual, all_blocks)
        fastest = min([*own, *flash_attn], key=lambda each: self.problem.cost(each.recipe, each.outline.seconds))
        # Liger has a loss of its own, and it would replace the tiles if Trainer applied it again.
        liger = [] if self.must_chunk else self._with("liger", split, fastest, all_blocks)
        return [
            *found,
            *combine(own, tier.blocks, cce),
            *combine(flash_attn, tier.blocks, losses + cce),
            *combine(liger, tier.without("tiling", "tile_tokens").blocks, [usual._replace(setting={})]),
        ]

    def _libraries_may_gain(self, batch: int, plain: Outline) -> bool:
        """A Triton kernel takes longer to launch than PyTorch's own, by an amount that nothing here predicts."""
        has_few_tokens = batch * (self.traits.job.seq or _FEW_TOKENS) < _FEW_TOKENS
        is_small = has_few_tokens or (plain.is_launch_bound and plain.peak_bytes <= self.budget_bytes)
        for name in self.libraries if is_small else ():
            self.problem.passed_over.setdefault(name, TOO_SMALL)
        return not is_small

    def _with(self, library: Library, split: Split, base: _Choice, is_last_resort: bool) -> list[_Choice]:
        """`base` with a library, if it can take it. One whose time leaves out work must not win by that."""
        setting = base.setting | LIBRARIES[library]
        if library not in self.libraries or not (recipe := self._recipe(split, setting)):
            return []
        if not (outline := self._outline(_on_all_blocks(recipe))):
            self.rule_out([library], self._outlines[_on_all_blocks(recipe)])
            return []
        is_timed = library == "flash-attn" or outline.matmul_flops >= _LEAST_FLOPS_SHARE * base.outline.matmul_flops
        self.problem.passed_over[library] = NO_GAIN if is_timed else _UNTIMED
        return [_Choice(setting, recipe, outline)] * (is_timed or is_last_resort)

    def _attentions(self, split: Split) -> list[_Choice]:
        for settings in attention_choices(self.traits, self.problem.device, self.problem.bounds):
            if usable := self._usable(split, {}, settings):
                return usable
        return []

    def _usable(self, split: Split, beside: Setting, settings: Iterable[Setting]) -> list[_Choice]:
        """Settings that come to one recipe, given what the user fixed, count once."""
        by_recipe: dict[Recipe, _Choice] = {}
        for setting in settings:
            if (recipe := self._recipe(split, beside, setting)) and (outline := self._outline(_on_all_blocks(recipe))):
                by_recipe[recipe] = _Choice(setting, recipe, outline)
        return list(by_recipe.values())

    def _added_up(
        self, recipe: Recipe, blocks: _Choice, usual: _Choice, others: tuple[_Choice, ...], all_blocks: bool
    ) -> Candidate:
        """The outline of `blocks`, with the difference that each of the others makes to the usual one."""
        searches_count = recipe.checkpointing and not (all_blocks or self._pins_checkpointing())
        whole = plain = blocks.outline
        if searches_count or recipe.checkpoint_blocks:
            plain = self._outline(_without_checkpointing(blocks.recipe)) or whole
        for other in others:
            whole, plain = whole.shifted(usual.outline, other.outline), plain.shifted(usual.outline, other.outline)
        whole = whole.holding(self.unseen_bytes_per_row * recipe.batch)
        if searches_count:
            recipe = self._with_fewest_blocks(recipe, whole, plain)
        return self._candidate(recipe, whole.checkpointing(self._blocks(recipe), plain))

    def _candidate(self, recipe: Recipe, outline: Outline) -> Candidate:
        sizes = outline.peak_bytes, outline.floor_bytes, outline.resident_bytes, outline.host_bytes
        seconds = outline.seconds * saver_overhead(recipe)
        return Candidate(recipe, *sizes, seconds, self.problem.cost(recipe, seconds))

    def _with_fewest_blocks(self, recipe: Recipe, whole: Outline, plain: Outline) -> Recipe:
        """The first blocks, since they hold their activations the longest."""

        def fits(count: int) -> bool:
            return whole.checkpointing(range(count), plain).peak_bytes <= self.budget_bytes

        count = 1 + bisect_left(range(1, self.traits.blocks), True, key=fits)
        if count >= self.traits.blocks:
            return recipe
        return dataclasses.replace(recipe, checkpoint_blocks=f"0-{count - 1}" if count > 1 else "0")

    def _blocks(self, recipe: Recipe) -> set[int]:
        with naming_flag("checkpoint_blocks"):
            choice = recipe.checkpoint_blocks or "100%"
            return chosen_blocks(choice, self.traits.blocks) if recipe.checkpointing else set()

    def _pins_checkpointing(self) -> bool:
        pinned = self.problem.pinned
        return any(name in pinned for name in _CHECKPOINTING) or "activations" in pinned.get("offload", ())

    def _recipe(self, split: Split, *settings: Setting) -> Recipe | None:
        """None if the settings cannot go with each other, or with what the user fixed."""
        pinned, chosen = self.problem.pinned, combined(*settings)
        ruled_out = {name for name, value in pinned.items() if not value}
        if ruled_out & chosen.keys() or ("tiling" in ruled_out and "tile_tokens" in chosen):
            return None
        try:
            return self._checked(Recipe(*split, **(chosen | pinned)))
        except InputError:
            return None

    def _checked(self, recipe: Recipe) -> Recipe:
        check_tokens(*reconcile(self.problem.job, recipe))
        return recipe if recipe.grad_accum > 1 else dataclasses.replace(recipe, sync_each_batch=False)

    def _outline(self, recipe: Recipe) -> Outline | None:
        if recipe not in self._outlines:
            try:
                self._outlines[recipe] = self._probe(recipe).outline
            except MemfitError as error:
                # A saver or a kernel refuses this model. A library that nobody asked for may also be broken.
                if not (isinstance(error, (InputError, SimulationError)) or self.problem.added_libraries(recipe)):
                    raise
                self._outlines[recipe] = error
        return outline if isinstance(outline := self._outlines[recipe], Outline) else None

    def _probe(self, recipe: Recipe, replays: bool = False) -> Probe:
        """Always eager: a compiled graph has no blocks to stand in for others."""
        problem = self.problem
        length = f" of {problem.job.seq:,} tokens" if problem.job.seq else ""
        problem.progress(f"Trying recipes for batch {recipe.batch}{length} on {problem.device.name}")
        return problem.simulate(probe, dataclasses.replace(recipe, compile=False), self.shortens, replays)


def _on_all_blocks(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, checkpoint_blocks=None)


def _without_checkpointing(recipe: Recipe) -> Recipe:
    offload = tuple(each for each in recipe.offload if each != "activations")
    return dataclasses.replace(
        recipe, checkpointing=False, checkpoint_mode=None, checkpoint_blocks=None, offload=offload
    )


def _unbeaten(choices: list[_Choice]) -> list[_Choice]:
    """Without those that an earlier one equals, or that any beats, in both time and memory."""
    kept: list[_Choice] = []
    for choice in sorted(choices, key=lambda each: (each.outline.seconds, each.outline.peak_bytes)):
        if not kept or choice.outline.peak_bytes < kept[-1].outline.peak_bytes:
            kept.append(choice)
    return kept
