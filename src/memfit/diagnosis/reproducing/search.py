"""Search setups, batches and lengths for those that fail as the log did.

Many lengths make one request of the right size with about the right total. Two things tell them apart: a replay on
the log's GPU, which must fail at just that request with just those totals, and that people choose round lengths.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from memfit.core.device import Device
from memfit.core.diagnosis import Cause, Match
from memfit.core.errors import InputError, SimulationError
from memfit.core.job import Recipe
from memfit.core.limits import MAX_TOKENS
from memfit.core.trace import Kind, Trace
from memfit.diagnosis.reproducing.matching import NEAR_SHARE, SCALING_ERROR_BYTES, Lead, Scaling, Target
from memfit.diagnosis.reproducing.setups import AGAINST_THE_STACK, ModelFacts, Setup, Sizes, job_and_recipe
from memfit.estimation.workers import simulate_in_worker
from memfit.models.sources import ModelSource
from memfit.parallel.zero import stage_of
from memfit.process.lazy import lazy_imports
from memfit.reports.flags import spell_options

with lazy_imports():
    from memfit.diagnosis.reproducing.sampling import full_trace, sample_trace

_LISTED = 5
_SEARCHED = "batch", "seq", "precision", "attention", "checkpointing", "parallel", "kernels", "compile"
_PROBE_SEQ = 1024
_ALIGNED_SEQ = 8
_MOST_CONFIRMED = 3
_ROUND_EVENTS, _ANY_EVENTS = 400_000, 1_500_000
"""How many events may be replayed for each setup: at round lengths, and then at any."""
# Costs, as of setups: what is added for each percent that the total is off, and taken for agreeing.
_PER_PERCENT, _EXACT, _TO_THE_DIGIT, _AS_LIKELY = 0.5, -8.0, -8.0, 3.0
_CAUSES: dict[Kind, Cause] = {
    "weights": "weights",
    "gradients": "optimizer-state",
    "optimizer_state": "optimizer-state",
    "logits": "logits",
}


class Size(NamedTuple):
    batch: int
    seq: int


class _Found(NamedTuple):
    cost: float
    match: Match


@dataclass
class Search:
    source: ModelSource
    device: Device
    facts: ModelFacts
    known: dict[str, Any]
    target: Target
    sizes: Sizes
    progress: Callable[[str], None]
    rank: int = 0
    _found: dict[tuple[str, int, int | None], _Found] = field(default_factory=dict)
    _traces: dict[str, Trace] = field(default_factory=dict)

    def run(self, setups: list[Setup]) -> list[Match]:
        """The best first. It stops at the first setup that reproduces the failure."""
        followed, errors, too_heavy = [], [], set()
        for setup in setups:
            if setup.cost >= AGAINST_THE_STACK and self._found:
                break
            if (
                weights := (setup.options["precision"] in ("fp16", "bf16"), setup.options.get("parallel"))
            ) in too_heavy:
                continue
            try:
                scaling = self._scaling(setup)
            except (InputError, SimulationError) as error:  # A setup that this model or GPU refuses.
                errors.append(error)
                continue
            close = self._follow_leads(setup, scaling)
            if self.target.cannot_load(scaling.trace):  # No other setting or length changes how that ends.
                too_heavy.add(weights)
                continue
            followed.append((setup, scaling, close))
            if self._replay(setup, scaling, [each for each in close if self.sizes.is_round(each.seq)], _ROUND_EVENTS):
                return self._ranked()
        if not followed and not too_heavy:
            raise errors[0]
        if len(lengths := self.sizes.lengths(1)) > 1 and lengths.step == 1:
            for each in followed:
                if self._try_other_lengths(*each):
                    break
        return self._ranked()

    def _try_other_lengths(self, setup: Setup, scaling: Scaling, close: list[Size]) -> bool:
        """The efficient attention kernel copies a mask whose length is no multiple of 8, so that is another trace."""
        close = [each for each in close if not self.sizes.is_round(each.seq)]
        attention = (self.known | setup.options).get("attention")
        if not (self.facts.is_eager or attention in ("eager", "flash", "flash-attn") or self.known.get("compile")):
            if self._replay(setup, scaling, [each for each in close if each.seq % _ALIGNED_SEQ == 0], _ROUND_EVENTS):
                return True
            scaling = self._scaling(setup, is_aligned=False)
            close = [each for each in self._follow_leads(setup, scaling, is_aligned=False) if each.seq % _ALIGNED_SEQ]
        return self._replay(setup, scaling, close, _ANY_EVENTS)

    def whole_trace(self, options: dict[str, Any]) -> Trace:
        key = repr(sorted(options.items()))
        if key not in self._traces:
            self._traces[key] = self._simulated(full_trace, options)
        return self._traces[key]

    def options_of(self, match: Match) -> dict[str, Any]:
        return self.known | match.options | {"batch": match.batch} | ({"seq": match.seq} if match.seq else {})

    def _simulated(self, function: Callable[..., Trace], options: dict[str, Any]) -> Trace:
        self.progress(f"Simulating {spell_options({name: options.get(name) for name in _SEARCHED})}")
        job, recipe = job_and_recipe(self.facts.job.model, options)
        rank = self.rank if stage_of(recipe) in (1, 2) and self.rank < recipe.devices else 0  # Only their ranks differ.
        return simulate_in_worker(function, self.source, job, recipe, self.device, rank)

    def _scaling(self, setup: Setup, is_aligned: bool = True) -> Scaling:
        facts, batch = self.facts, self.known.get("batch", 2)
        is_free = facts.job.seq is not None and "seq" not in self.known
        seq = self.known.get("seq", 1)
        if is_free:
            longest = self.sizes.lengths(1)[-1]
            seq = min(2 * facts.window or _PROBE_SEQ, 1 << (longest.bit_length() - 2), MAX_TOKENS // (4 * batch))
            seq += -seq % (self.known.get("context_parallel") or 1) - (not is_aligned)
        options = self.known | setup.options | {"batch": batch} | ({"seq": seq} if is_free else {})
        trace = self._simulated(sample_trace, options)
        longer = self._simulated(sample_trace, options | {"seq": 2 * seq}) if is_free else None
        wider = None if "batch" in self.known else self._simulated(sample_trace, options | {"batch": 2 * batch})
        return Scaling(trace, seq, batch, longer, wider)

    def _follow_leads(self, setup: Setup, scaling: Scaling, is_aligned: bool = True) -> list[Size]:
        """Notes the near matches. Returns the batches and lengths that may match exactly, the likeliest first."""
        close: dict[Size, float] = {}
        for batch in self.sizes.batches():
            curves, lengths = scaling.curves(batch), self.sizes.lengths(batch)
            for lead in self.target.leads(scaling.trace, curves, lengths):
                is_steady = lead.held.at(lead.lengths[-1]) <= 1.01 * lead.held.at(lead.lengths[0])
                if is_steady and len(lead.lengths) > 1 and curves[lead.event][:2] == (0, 0):
                    self._note(setup, scaling, lead, batch, None, curves[lead.event].constant)
                    continue
                for seq in {self.sizes.roundest(each) for each in (lead.lengths, lead.close_lengths) if each}:
                    seq -= not is_aligned and seq % _ALIGNED_SEQ == 0
                    self._note(setup, scaling, lead, batch, seq, curves[lead.event].at(seq))
                for seq in lead.close_lengths:
                    close[Size(batch, seq)] = self.sizes.oddness(batch, seq)
        return sorted(close, key=close.__getitem__)

    def _note(self, setup: Setup, scaling: Scaling, lead: Lead, batch: int, seq: int | None, size_bytes: float) -> None:
        if self.target.is_request(round(size_bytes)):
            held_bytes = round(lead.held.at(seq or lead.lengths[0]))
            site = scaling.trace.allocations[lead.event].site
            match = Match(batch, seq, setup.options, site, self.target.printed(round(size_bytes)), held_bytes)
            self._keep(match, setup.cost + self._cost_of_missing(held_bytes))

    def _replay(self, setup: Setup, scaling: Scaling, sizes: list[Size], most_events: int) -> bool:
        """Whether a whole simulation confirms one of them, beyond what chance would do."""
        self.progress(f"Replaying other sizes with {spell_options(setup.options)}")
        chosen = self._agreeing(scaling, sizes, most_events)
        if not chosen and sizes and not self.sizes.oddness(*sizes[0]):
            chosen = sizes[:1]  # Scaling is not exact, so the roundest gets a whole simulation all the same.
        if "batch" in self.known:
            return any(self._confirm(setup, *size) for size in chosen[:_MOST_CONFIRMED])
        confirmed = [size for size in chosen[:_LISTED] if self._confirm(setup, *size)]  # Several may fail alike.
        return bool(confirmed)

    def _agreeing(self, scaling: Scaling, sizes: list[Size], most_events: int) -> list[Size]:
        """Those whose scaled trace runs out about as the log did, the nearest first."""
        curves = {batch: scaling.curves(batch) for batch in {batch for batch, _ in sizes}}
        distances: dict[Size, float] = {}
        for batch, seq in sizes:
            scaled, misses = [max(round(curve.at(seq)), 1) for curve in curves[batch]], []
            for oldest_first in (True, False) if self.sizes.is_round(seq) else (True,):
                oom, events = self.target.replay(scaling.trace, scaled, oldest_first)
                most_events -= events
                if oom and (distance := self.target.distance(oom, scaled[oom.event])) < SCALING_ERROR_BYTES:
                    misses.append(distance - self.target.agrees_to_the_digit(oom))  # Below zero, if it is exact.
            if misses:
                distances[Size(batch, seq)] = min(misses)
            if most_events <= 0 or (min(misses, default=0) < 0 and "batch" in self.known):
                break
        return sorted(distances, key=distances.__getitem__)

    def _confirm(self, setup: Setup, batch: int, seq: int) -> bool:
        length = seq if self.facts.job.seq else None
        trace = self.whole_trace(self.known | setup.options | {"batch": batch} | ({"seq": seq} if length else {}))
        sizes = [each.size_bytes for each in trace.allocations]
        for oldest_first in (True, False):
            oom = self.target.replay(trace, sizes, oldest_first)[0]
            if oom and self.target.distance(oom, sizes[oom.event]) == 0:
                site = trace.allocations[oom.event].site._replace(step=oom.step)
                figures = self.target.printed(sizes[oom.event]), oom.allocated_bytes, oom.reserved_bytes
                to_the_digit = self.target.agrees_to_the_digit(oom)
                cost = setup.cost + _EXACT + _TO_THE_DIGIT * to_the_digit
                part = _largest_part(trace, oom.event, length)
                self._keep(Match(batch, length, setup.options, site, *figures, is_exact=True, largest_part=part), cost)
                return to_the_digit or self.sizes.is_round(seq)
        return False

    def _keep(self, match: Match, cost: float) -> None:
        if self.facts.job.seq is None:
            match = dataclasses.replace(match, seq=None)
        elif match.seq and self.facts.window and "seq" not in self.known:
            match = dataclasses.replace(match, shortest_seq=match.seq - self.facts.window + 1)
        is_sizeless = match.seq is None and self.facts.job.seq is not None
        if is_sizeless:
            match = dataclasses.replace(match, batch=self.known.get("batch", Recipe.batch))
        cost += 0 if is_sizeless else self.sizes.oddness(match.batch, match.seq or 1)
        key = repr(match.options), match.batch, match.seq
        if key not in self._found or cost < self._found[key].cost:
            self._found[key] = _Found(cost, match)

    def _ranked(self) -> list[Match]:
        ranked = sorted(self._found.values(), key=lambda found: (found.cost, -(found.match.seq or 0)))
        matches = [found.match for found in ranked[:_LISTED] if found.cost <= ranked[0].cost + _AS_LIKELY]
        return [self._as_simulated(match) for match in matches[:1]] + matches[1:]

    def _as_simulated(self, match: Match) -> Match:
        """The figures that are shown beside the real ones come from a whole simulation, and not from scaling."""
        allocated = self.target.figures.allocated
        if match.is_exact or allocated is None or (match.seq is None and self.facts.job.seq):
            return match
        trace = self.whole_trace(self.options_of(match))
        sizes, possible = [each.size_bytes for each in trace.allocations], self.target.possible_events(trace)
        events = [event for step in trace.steps for event in step]
        levels = accumulate((sizes[event] if event >= 0 else -sizes[~event] for event in events), initial=0)
        pairs = zip(events, levels, strict=False)
        alike = [pair for pair in pairs if pair[0] in possible and self.target.is_request(sizes[pair[0]])]
        alike = [pair for pair in alike if abs(pair[1] - allocated) <= NEAR_SHARE * allocated]
        if not alike:
            return match
        event, held_bytes = min(alike, key=lambda pair: abs(pair[1] - match.allocated_bytes))
        return dataclasses.replace(match, site=trace.allocations[event].site, allocated_bytes=held_bytes)

    def _cost_of_missing(self, held_bytes: int) -> float:
        allocated = self.target.figures.allocated
        return _PER_PERCENT * 100 * abs(held_bytes / allocated - 1) if allocated else 0


def _largest_part(trace: Trace, failed: int, seq: int | None) -> Cause:
    """Of what is in use when an allocation fails, counting that allocation."""
    events = [event for step in trace.steps for event in step]
    events = events[: events.index(failed) + 1]
    sizes: Counter[Cause] = Counter()
    for index in {event for event in events if event >= 0} - {~event for event in events if event < 0}:
        each = trace.allocations[index]
        is_square = len(each.shape) > 3 and each.shape[-2:] == (seq, seq)
        rest: Cause = "optimizer-state" if each.site.phase == "optimizer" else "activations"
        sizes[_CAUSES.get(each.kind, "attention" if is_square else rest)] += each.size_bytes
    return max(sizes, key=sizes.__getitem__)
