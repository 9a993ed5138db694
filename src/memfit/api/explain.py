"""`memfit.explain`."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.api.observing import observer
from memfit.api.plan import Question
from memfit.api.request import JOB_OPTIONS, RECIPE_OPTIONS, Model, Request, check_names, given
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.catalogue import find_device
from memfit.core.device import Device
from memfit.core.diagnosis import STAGE_OF_PHASE, Diagnosis, Match, Reproduction, Stage
from memfit.core.errors import InputError
from memfit.core.job import LAYOUT_OPTIONS
from memfit.core.options import flag_name, naming_flag
from memfit.core.plan import Goal
from memfit.core.secrets import Secrets
from memfit.core.trace import Phase
from memfit.core.units import MIB, format_bytes, parse_count
from memfit.diagnosis.causes import diagnose
from memfit.diagnosis.incident import Incident, read_exception, read_log
from memfit.diagnosis.opening import decoded, is_pickle, opened, pieces_of
from memfit.diagnosis.reproducing import setups as cards
from memfit.diagnosis.reproducing.matching import Target
from memfit.diagnosis.reproducing.search import Search, revised
from memfit.diagnosis.reproducing.setups import ModelFacts, Sizes, job_and_recipe, setups, stated_options
from memfit.diagnosis.snapshot_causes import diagnose_snapshot
from memfit.diagnosis.snapshots import load_plain, read_recordings
from memfit.estimation.verdict import judge
from memfit.planning.knobs import Bounds, Problem
from memfit.planning.planner import Planner
from memfit.process.worker import call_simulator
from memfit.reports.flags import spell_options

File = str | os.PathLike[str]


def explain(
    failure: File | BaseException,
    model: Model | None = None,
    device: str | Device | None = None,
    *,
    memory: str | int | None = None,
    encoding: str | None = None,
    compare: File | None = None,
    device_index: int | None = None,
    fixes: bool = True,
    quiet: bool = False,
    **options: Any,
) -> Diagnosis:
    """Say why memory ran out, from a log, a traceback, a caught exception or a PyTorch memory snapshot.

    A string is a path if that file exists, and otherwise the text itself. `compare` is a second snapshot. With a
    `model`, the failure is reproduced on the simulated GPU, and `results` holds fixes. `device`, `memory` and
    `options`, the fields of `Job` and `Recipe`, then describe the run that failed, and override what is inferred.
    `fixes=False` stops after the reproduction.

        >>> memfit.explain("DefaultCPUAllocator: can't allocate memory: you tried to allocate 512 bytes.").cause
        'host-memory'
    """
    if model is None:
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS])
        for name in given(options | {"device": device, "memory": memory}, [*options, "device", "memory"]):
            raise InputError(
                f"{flag_name(name)} describes a run to reproduce, which needs its model. Add --model MODEL."
            )
        return Secrets().hide_in(_read(failure, compare, device_index)[0])
    diagnosis, incident = _read(failure, compare, device_index)
    return Fixing.read(model, device, memory, options, quiet).add_to(
        Secrets().hide_in(diagnosis), incident, plans=fixes
    )


def _read(failure: Any, compare: File | None, device_index: Any) -> tuple[Diagnosis, Incident]:
    with naming_flag("device_index"):
        index = None if device_index is None else parse_count(device_index, minimum=0)
    if isinstance(failure, BaseException):
        diagnosis, incident = _of_text(read_exception(failure), f"This {type(failure).__name__}")
    elif not isinstance(failure, (str, os.PathLike)):
        raise InputError(f"memfit.explain takes a path, a text or an exception, not a {type(failure).__name__}.")
    elif isinstance(failure, str) and not _names_a_file(failure):
        incident_found = read_log(pieces_of(failure))
        is_a_name = incident_found is None and len(failure.split()) == 1
        diagnosis, incident = _of_file(failure, index) if is_a_name else _of_text(incident_found, "The text")
    else:
        diagnosis, incident = _of_file(os.fspath(failure), index)
    if not diagnosis.snapshots and (compare is not None or index is not None):
        raise InputError("--compare and --device-index are for snapshots, and this is a log. Leave them out.")
    if compare is None:
        return diagnosis, incident
    other = _of_file(os.fspath(compare), index)[0].snapshots
    if not other:
        raise InputError(f"--compare: {compare} is a log. Give a second snapshot.")
    return dataclasses.replace(diagnosis, snapshots=(*diagnosis.snapshots, *other)), incident


def _of_file(file: str, device_index: int | None) -> tuple[Diagnosis, Incident]:
    name = "Standard input" if file == "-" else file
    with opened(file) as pieces:
        first = next(pieces)
        if is_pickle(first):
            recordings = read_recordings(load_plain(chain([first], pieces), name), name)
            return diagnose_snapshot(recordings, device_index, name)
        if first.startswith(b"PK\x03\x04"):
            raise InputError(f"{name} is a zip archive, as torch.save writes. Give the log or the snapshot itself.")
        return _of_text(read_log(decoded(first, pieces)), name)


def _of_text(incident: Incident | None, name: str) -> tuple[Diagnosis, Incident]:
    if incident is None:
        raise InputError(
            f"{name} holds no memory error that memfit knows. Give the whole output, with the line that says that "
            "memory ran out. If the process just vanished, give what `dmesg -T` prints."
        )
    return diagnose(incident), incident


def _names_a_file(text: str) -> bool:
    try:
        return "\n" not in text and Path(text).expanduser().exists()
    except (OSError, ValueError, RuntimeError):  # Too long, or no path at all.
        return False


# JOINED: The part of `memfit.explain` that needs a model: reproduce the failure, then plan a way out of it.

_PHASES: dict[Stage, Phase | None] = {stage: phase for phase, stage in STAGE_OF_PHASE.items() if stage != "eval"}
_PHASES |= {"loss": "forward", "unknown": None}
_NOT_THE_JOB = "host-memory", "shape-bug", "not-device-memory", "leak"
_SAFE_TARGET_SEQ = 512
_TRAINER_EVAL_BATCH = 8
_IN_OWN_CODE = Bounds(may_drop_mask=False, may_step_in_backward=False, may_choose_layout=False)


@dataclass
class Fixing:
    request: Request
    flags: dict[str, Any]
    """They describe the run that failed, and bind no fix."""
    device: Device | None
    quiet: bool
    _assumptions: list[str] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, model: Model, device: Any, memory: Any, options: dict[str, Any], quiet: bool) -> "Fixing":
        check_names(options, [*JOB_OPTIONS, *RECIPE_OPTIONS])
        request = Request.read(model, options)
        if request.is_sweep:
            raise InputError("--batch is the one that failed. Give one, or leave it out.")
        names = [*request.source.options, *given(options, list(options))]
        flags = {name: value for name, value in (vars(request.job) | vars(request.recipes[0])).items() if name in names}
        flags |= {"checkpointing": True} if request.recipes[0].checkpointing else {}
        card = None if device is None and memory is None else find_device(device, memory)
        if card and card.backend == "cpu":
            raise InputError("--device: failures are reproduced on a simulated GPU. Give a card from `memfit devices`.")
        return cls(request, flags, card, quiet)

    def add_to(self, diagnosis: Diagnosis, incident: Incident, plans: bool) -> Diagnosis:
        device = self._card(diagnosis, incident)
        if device is None:
            return self._with(diagnosis, None, [])
        settings = incident.settings
        arguments = self.request.source, self.request.job, settings.get("trainable_parameters")
        facts: ModelFacts = call_simulator("memfit.diagnosis.reproducing.sampling:describe", *arguments)
        known = stated_options(settings, facts) | self.flags
        self._warnings += _doubts(incident, known, facts)
        with observer(self.quiet) as display:
            search = self._search(incident, device, facts, known, lambda text: display.progress(text, 0, None))
            choices = setups(known, settings, facts, device)
            matches = search.run(choices) if self._can_search(incident) else []
            failed = self._failed_run(search, matches, choices[0].options, incident)
            card = self._card_for_fixes(device, incident, matches)
            diagnosis = revised(diagnosis, matches[0]) if matches else diagnosis
            if failed is None or not plans or not self._fails_too(search, failed, card):
                return self._with(diagnosis, card, matches)
        return self._planned(self._with(diagnosis, card, matches), failed, facts, card)

    def _card(self, diagnosis: Diagnosis, incident: Incident) -> Device | None:
        if diagnosis.cause in _NOT_THE_JOB and diagnosis.confidence != "low":
            self._warnings.append(f"Nothing was simulated: no recipe fixes a failure of this kind ({diagnosis.cause}).")
            return None
        if self.device:
            return self.device
        if diagnosis.backend not in ("cuda", "rocm") or not incident.figures.capacity:
            self._warnings.append("Nothing was simulated: no CUDA or ROCm card's capacity is stated. Give --device.")
            return None
        device, reason = cards.infer_card(incident.figures, diagnosis.backend)
        self._assumptions.append(reason)
        return device

    def _search(
        self,
        incident: Incident,
        device: Device,
        facts: ModelFacts,
        known: dict[str, Any],
        progress: Callable[[str], None],
    ) -> Search:
        recipe = job_and_recipe(facts.job.model, known)[1]
        room_bytes = cards.room_at_failure(device.in_layout(recipe), incident.figures)
        frame = next((each for each in reversed(incident.frames) if "/torch/" not in each.path), None)
        settings = AllocatorSettings.parse(recipe.alloc_conf)
        target = Target(incident.figures, _PHASES.get(incident.phase), frame, room_bytes, settings)
        named_seq = incident.settings.get("max_seq") if facts.job.seq else None
        named_seq = named_seq if named_seq and named_seq <= (facts.longest_seq or named_seq) else None
        return Search(self.request.source, device, facts, known, target, Sizes(facts, known, named_seq), progress)

    def _can_search(self, incident: Incident) -> bool:
        if incident.phase not in _PHASES:
            self._warnings.append(f"Only training steps are searched, and this failed in phase {incident.phase}.")
        elif incident.figures.requested is None:
            self._warnings.append("The message states no request, so there is nothing to match.")
        return self._was_searched(incident)

    def _failed_run(
        self, search: Search, matches: list[Match], likeliest: dict[str, Any], incident: Incident
    ) -> dict[str, Any] | None:
        """Its options, at the longest length that it may meet. None if too little is known to vouch for a fix."""
        known, facts = search.known, search.facts
        options = search.options_of(matches[0]) if matches else likeliest | known
        if not matches and self._was_searched(incident):
            self._warnings.append(
                "No setting that was tried fails as the log did. The run may use LoRA, another task or optimizer, a "
                "loop that keeps more, or memory that leaked. Flags such as --lora and --keep-outputs describe it."
            )
        if facts.job.seq and "seq" not in known:
            seq = max(options.get("seq", 0), search.sizes.named_seq or 0) or (facts.job.seq if matches else 0)
            if not seq:
                self._warnings.append("No fix is given, since the length is unknown. Give --seq.")
                return None
            why = "The failure does not depend on the length. " * (bool(matches) and matches[0].seq is None)
            self._warnings.append(f"{why}The fixes hold up to {seq:,} tokens. If a batch may be longer, give --seq.")
            options["seq"] = seq
        if incident.phase == "eval":
            if "eval_batch" in incident.settings:
                known = {"eval_batch": incident.settings["eval_batch"]} | known
            options["eval_batch"] = known.get("eval_batch", _TRAINER_EVAL_BATCH)
        inferred = {name: value for name, value in options.items() if name not in known}
        if len(matches) > 1:
            self._warnings.append("Several settings match the log. The fixes are for the first; flags choose another.")
        if inferred and not (matches and matches[0].is_exact):
            self._assumptions.append(f"The run is taken to have had {spell_options(inferred)}.")
        if "16" in inferred.get("precision", "") and "precision" not in incident.settings:
            self._assumptions.append("fp16 and bf16 mostly need the same memory. If the run used the other, keep it.")
        if "grad_accum" not in known:
            self._assumptions.append("No accumulation is stated, so none is assumed. --grad-accum gives it.")
        return options

    def _was_searched(self, incident: Incident) -> bool:
        return incident.phase in _PHASES and incident.figures.requested is not None

    def _card_for_fixes(self, device: Device, incident: Incident, matches: list[Match]) -> Device:
        figures = incident.figures
        is_near = matches and not matches[0].is_exact
        unexplained_bytes = max((figures.allocated or 0) - matches[0].allocated_bytes, 0) if is_near else 0
        card = cards.as_found(device, figures, unexplained_bytes)
        if card.context_bytes > device.context_bytes + 16 * MIB:
            self._assumptions.append(
                f"The fixes leave {format_bytes(card.context_bytes)} of the card for what the log shows beyond the "
                "simulated tensors: the context, other processes, and any difference in the allocated total."
            )
        return card

    def _fails_too(self, search: Search, options: dict[str, Any], card: Device) -> bool:
        """A simulation that has room where the real run had none cannot vouch for any fix."""
        if self.device and search.target.figures.capacity and not cards.is_the_logs(self.device, search.target.figures):
            self._assumptions.append(f"The fixes are for {card.name}, which is not the size of the log's card.")
            return True
        recipe = job_and_recipe(search.facts.job.model, options)[1]
        if judge(search.whole_trace(options), card.in_layout(recipe), search.target.settings).verdict != "fits":
            return True
        self._warnings.append(
            f"No fix is given: with {spell_options(options)} the simulated job fits, so the real one held something "
            "more. Look for a leak, a longer batch or evaluation, with `memfit estimate --device D -- python train.py`."
        )
        return False

    def _planned(self, diagnosis: Diagnosis, failed: dict[str, Any], facts: ModelFacts, card: Device) -> Diagnosis:
        if facts.job.target_seq and "target_seq" not in failed:
            failed = failed | {"target_seq": max(min(_SAFE_TARGET_SEQ, failed["seq"]), facts.job.target_seq)}
            self._warnings.append(f"The fixes hold for targets of up to {failed['target_seq']} tokens (--target-seq).")
        job, recipe = job_and_recipe(facts.job.model, failed)
        layout = {name: failed[name] for name in LAYOUT_OPTIONS if name in failed}
        problem = Problem(self.request.source.without_checkpointing(), job, card, layout, _IN_OWN_CODE)
        advice = Question(Planner(problem, [card], Goal(global_batch=recipe.global_batch))).advise(self.quiet)
        assert diagnosis.reproduction is not None
        diagnosis = self._with(diagnosis, card, list(diagnosis.reproduction.matches))
        notes = (*diagnosis.notes, *advice.notes)
        return dataclasses.replace(diagnosis, results=advice.results, trade_offs=advice.trade_offs, notes=notes)

    def _with(self, diagnosis: Diagnosis, card: Device | None, matches: list[Match]) -> Diagnosis:
        reproduction = Reproduction(card, tuple(matches), tuple(self._assumptions), tuple(self._warnings))
        return dataclasses.replace(diagnosis, reproduction=reproduction, seq=matches[0].seq if matches else None)


def _doubts(incident: Incident, known: dict[str, Any], facts: ModelFacts) -> Iterator[str]:
    settings = incident.settings
    if settings.get("foreign_engine"):
        yield "The stack shows DeepSpeed, Megatron, Unsloth or vLLM. The fixes are for plain PyTorch and transformers."
    if "lora" in known and not (facts.adapters or facts.job.lora or "lora" in settings):
        yield f"The stack shows adapters, and not their rank, so {known['lora']} is assumed. Give --lora."
    if facts.adapters:
        yield f"The log's count of trainable parameters is taken to mean {spell_options(facts.adapters)}."
    if facts.is_partly_trained and "lora" not in known:
        yield f"The log trains {settings['trainable_parameters']:,} parameters, and the simulation all. Give --lora."
    if "parallel" in settings and "devices" not in known:
        yield "The stack shows FSDP, and not how many devices. One is assumed. Give --devices and --parallel fsdp."
    if "global_tokens" in known and facts.job.global_tokens is None:
        yield "The stack shows global tokens, and not how many. One is assumed. Give --global-tokens."
