"""Reproduce a failure on the simulated GPU, and set up the planner's search for a recipe that avoids it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.device import Device
from memfit.core.diagnosis import STAGE_OF_PHASE, Cause, Diagnosis, Match, Reproduction, Stage
from memfit.core.job import MESH_OPTIONS, Job, Recipe
from memfit.core.packages import DEEPSPEED, packages_of
from memfit.core.plan import Goal, Library, can_train
from memfit.core.trace import Phase
from memfit.core.units import MIB, format_bytes
from memfit.diagnosis.causes import Clue, conclusion
from memfit.diagnosis.incident import Incident, libraries_in
from memfit.diagnosis.reproducing import setups
from memfit.diagnosis.reproducing.matching import Target
from memfit.diagnosis.reproducing.search import Search
from memfit.diagnosis.reproducing.setups import ModelFacts, Sizes, job_and_recipe
from memfit.estimation.forecast import judge
from memfit.estimation.workers import simulate_in_worker
from memfit.models.sources import ModelSource
from memfit.parallel.zero import stage_of
from memfit.planning.knobs import Bounds, Problem
from memfit.planning.layouts import setting_of
from memfit.planning.libraries import liger_may_know
from memfit.planning.planner import Planner
from memfit.process.lazy import lazy_imports
from memfit.process.worker import call_simulator
from memfit.reports.flags import spell_options

with lazy_imports():
    from memfit.diagnosis.reproducing.sampling import describe
    from memfit.estimation.estimator import forecast_job

_PHASES: dict[Stage, Phase | None] = {stage: phase for phase, stage in STAGE_OF_PHASE.items() if stage != "eval"}
_PHASES |= {"loss": "forward", "unknown": None}
_NOT_THE_JOB = "host-memory", "shape-bug", "not-device-memory", "leak"
_SAFE_TARGET_SEQ = 512
_TRAINER_EVAL_BATCH = 8
_IN_OWN_CODE = Bounds(may_drop_mask=False, may_step_in_backward=False, may_choose_layout=False)
_LIBRARIES_FOR: dict[Cause, tuple[Library, ...]] = {
    "logits": ("liger", "cce"),
    "attention": ("flash-attn",),
    "activations": ("liger", "flash-attn"),
}


@dataclass
class Reproducer:
    incident: Incident
    source: ModelSource
    job: Job
    flags: dict[str, Any]
    """They describe the run that failed, and do not constrain a fix, except that it keeps their libraries."""
    device: Device | None
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def run(
        self, diagnosis: Diagnosis, plans: bool, progress: Callable[[str], None]
    ) -> tuple[Diagnosis, list[Planner]]:
        """There are no planners unless it `plans`, and a fix could be trusted. The first keeps the run's layout."""
        device, settings = self._gpu(diagnosis), self._settings
        if device is None:
            return self._added_to(diagnosis, None, []), []
        facts = call_simulator(describe, self.source, self.job, settings.get("trainable_parameters"))
        known = setups.stated_options(settings, facts) | setups.stated_layout(settings, self.flags) | self.flags
        self.warnings += _doubts(settings, known, facts)
        search, choices = self._search(device, facts, known, progress), setups.setups(known, settings, facts, device)
        matches = self._matches(search, choices)
        failed = self.failed_run(search, matches, choices[0].options)
        gpu, planners = self._gpu_for_fixes(device, matches), []
        diagnosis = _revised(diagnosis, matches[0]) if matches else diagnosis
        if failed and plans and self._fails_too(search, failed, gpu):
            planners = list(self._planners(failed, facts, gpu, diagnosis.candidates))
        return self._added_to(diagnosis, gpu, matches), planners

    @property
    def libraries(self) -> dict[str, Any]:
        """Those that the failed run had."""
        return libraries_in(self._settings | self.flags)

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """Liger silently leaves alone a model that it has no kernels for."""
        settings = dict(self.incident.settings)
        if settings.get("kernels") == "liger" and not liger_may_know(self.source.fields.get("model_type", "")):
            del settings["kernels"]
        return settings

    def _gpu(self, diagnosis: Diagnosis) -> Device | None:
        if diagnosis.cause in _NOT_THE_JOB and diagnosis.confidence != "low":
            self.warnings.append(f"Nothing was simulated: no recipe fixes a failure of this kind ({diagnosis.cause}).")
            return None
        packages = packages_of(Recipe(**self.libraries))
        known = self._settings | setups.stated_layout(self._settings, self.flags) | self.flags
        is_zero = str(known.get("parallel", "zero" * ("deepspeed" in known))).startswith("zero") and "devices" in known
        used = [*packages, *[DEEPSPEED["zero2"]] * is_zero]
        if missing := [each for each in used if not (each.has_stand_in or each.is_installed)]:
            # Without it, the same request would be matched at a length that is too short.
            needs = f"the run used {missing[0].name}, which is not installed here"
            self.warnings.append(f"Nothing was simulated: {needs}. Run `{missing[0].install_command}`.")
            return None
        if self.device:
            return self.device
        if diagnosis.backend not in ("cuda", "rocm") or not self.incident.figures.capacity:
            self.warnings.append("Nothing was simulated: the log states no CUDA or ROCm GPU's capacity. Give --device.")
            return None
        device, reason = setups.infer_gpu(self.incident.figures, diagnosis.backend, packages)
        self.assumptions.append(reason)
        return device

    def _search(
        self, device: Device, facts: ModelFacts, known: dict[str, Any], progress: Callable[[str], None]
    ) -> Search:
        incident, recipe = self.incident, job_and_recipe(facts.job.model, known)[1]
        room_bytes = setups.room_at_failure(device.in_layout(recipe), incident.figures)
        frame = next((each for each in reversed(incident.frames) if "/torch/" not in each.path), None)
        settings = AllocatorSettings.parse(recipe.alloc_conf)
        target = Target(incident.figures, _PHASES.get(incident.phase), frame, room_bytes, settings)
        named_seq = incident.settings.get("max_seq") if facts.job.seq else None
        named_seq = named_seq if named_seq and named_seq <= (facts.longest_seq or named_seq) else None
        sizes = Sizes(facts, known, named_seq)
        return Search(self.source, device, facts, known, target, sizes, progress, incident.rank)

    def _matches(self, search: Search, choices: list[setups.Setup]) -> list[Match]:
        if (phase := self.incident.phase) not in _PHASES:
            self.warnings.append(f"memfit reproduces only training steps, and this failed in the {phase} phase.")
        elif self.incident.figures.requested is None:
            self.warnings.append("The message does not say how much was requested, so there is nothing to match.")
        elif matches := search.run(choices):
            return matches
        else:
            self.warnings.append(
                "No setting that was tried fails as the log did. The run may use LoRA, another task or optimizer, or a "
                "loop that keeps more tensors, or it may leak. Describe it with flags like --lora and --keep-outputs."
            )
        return []

    def failed_run(self, search: Search, matches: list[Match], likeliest: dict[str, Any]) -> dict[str, Any] | None:
        """Its options, at the longest sequence that it may meet. None if too little is known to trust a fix."""
        known, facts, logged = search.known, search.facts, self.incident.settings
        options = search.options_of(matches[0]) if matches else likeliest | known
        if facts.job.seq and "seq" not in known:
            seq = max(options.get("seq", 0), search.sizes.named_seq or 0) or (facts.job.seq if matches else 0)
            if not seq:
                self.warnings.append("No fix is given, since the sequence length is unknown. Give --seq.")
                return None
            why = "The failure does not depend on the sequence length. " * (bool(matches) and matches[0].seq is None)
            self.warnings.append(f"{why}The fixes hold up to {seq:,} tokens. If a batch may be longer, give --seq.")
            options["seq"] = seq
        if self.incident.phase == "eval":
            if "eval_batch" in logged:
                known = {"eval_batch": logged["eval_batch"]} | known
            options["eval_batch"] = known.get("eval_batch", _TRAINER_EVAL_BATCH)
        inferred = {name: value for name, value in options.items() if name not in known}
        if len(matches) > 1:
            self.warnings.append(
                "Several settings match the log. The fixes are for the first. Give flags to pick another."
            )
        if inferred and not (matches and matches[0].is_exact):
            self.assumptions.append(f"The run is assumed to have had {spell_options(inferred)}.")
        if "16" in inferred.get("precision", "") and "precision" not in logged:
            self.assumptions.append("fp16 and bf16 mostly need the same memory. If the run used the other, keep it.")
        if "grad_accum" not in known:
            self.assumptions.append("The log shows no gradient accumulation. If the run had it, give --grad-accum.")
        return options

    def _gpu_for_fixes(self, device: Device, matches: list[Match]) -> Device:
        figures = self.incident.figures
        is_near = matches and not matches[0].is_exact
        unexplained_bytes = max((figures.allocated or 0) - matches[0].allocated_bytes, 0) if is_near else 0
        gpu = setups.as_found(device, figures, unexplained_bytes)
        if gpu.context_bytes > device.context_bytes + 16 * MIB:
            self.assumptions.append(
                f"The fixes leave {format_bytes(gpu.context_bytes)} of the GPU for what the log shows beyond the "
                "simulated tensors: the CUDA context, other processes, and any difference in the allocated total."
            )
        return gpu

    def _fails_too(self, search: Search, options: dict[str, Any], gpu: Device) -> bool:
        """A simulation that has room where the real run had none cannot confirm any fix."""
        figures = self.incident.figures
        if self.device and figures.capacity and not setups.has_logged_capacity(self.device, figures):
            self.assumptions.append(f"The fixes are for {gpu.name}, whose memory differs from the GPU in the log.")
            return True
        job, recipe = job_and_recipe(search.facts.job.model, options)
        if judge(search.whole_trace(options), gpu.in_layout(recipe), search.target.settings).verdict != "fits":
            return True
        if not can_train(recipe) and not simulate_in_worker(forecast_job, self.source, job, recipe, gpu).fits:
            return True  # Under ZeRO or with experts, another rank needs more.
        self.warnings.append(
            f"No fix is given: with {spell_options(options)} the simulated job fits, so the real one held something "
            "more. Look for a leak, a longer batch or evaluation, with `memfit estimate --device D -- python train.py`."
        )
        return False

    def _planners(
        self, failed: dict[str, Any], facts: ModelFacts, gpu: Device, causes: tuple[Cause, ...]
    ) -> Iterator[Planner]:
        if facts.job.target_seq and "target_seq" not in failed:
            failed = failed | {"target_seq": max(min(_SAFE_TARGET_SEQ, failed["seq"]), facts.job.target_seq)}
            self.warnings.append(f"The fixes hold for targets of up to {failed['target_seq']} tokens (--target-seq).")
        job, recipe = job_and_recipe(facts.job.model, failed)
        layout = setting_of(recipe) if recipe.parallel else {}
        libraries = frozenset(library for cause in causes for library in _LIBRARIES_FOR.get(cause, ()))
        source, bounds = self.source.without_checkpointing(), dataclasses.replace(_IN_OWN_CODE, libraries=libraries)
        problem = Problem(source, job, gpu, layout | self.libraries, bounds, offers_libraries=True)
        goal = Goal(global_batch=recipe.global_batch)
        yield Planner(problem, [gpu], goal, explains=not stage_of(recipe))  # There each runner-up runs several ranks.
        if recipe.devices > 1:  # Other layouts of the same stack: DeepSpeed's stages, or PyTorch's meshes.
            strategies = tuple(DEEPSPEED) if stage_of(recipe) else ("ddp", "fsdp")
            bounds = dataclasses.replace(bounds, may_choose_layout=True, strategies=strategies)
            pinned = {"devices": recipe.devices} | self.libraries
            yield Planner(Problem(source, job, gpu, pinned, bounds, ruled_out=layout), [gpu], goal)

    def _added_to(self, diagnosis: Diagnosis, gpu: Device | None, matches: list[Match]) -> Diagnosis:
        reproduction = Reproduction(gpu, tuple(matches), tuple(self.assumptions), tuple(self.warnings), self.libraries)
        return dataclasses.replace(diagnosis, reproduction=reproduction, seq=matches[0].seq if matches else None)


def _revised(diagnosis: Diagnosis, match: Match) -> Diagnosis:
    """A failure that has been reproduced exactly settles what its text left open."""
    if not match.is_exact or diagnosis.confidence != "low" or match.largest_part is None:
        return diagnosis
    phase = STAGE_OF_PHASE[match.site.phase] if diagnosis.phase == "unknown" else diagnosis.phase
    evidence = "The simulated job fails with the same figures, so nothing leaked. This cause holds the most at the OOM."
    fields = conclusion([Clue((match.largest_part,), "medium", evidence)], phase)
    return dataclasses.replace(diagnosis, phase=phase, **fields)


def _doubts(settings: dict[str, Any], known: dict[str, Any], facts: ModelFacts) -> Iterator[str]:
    if settings.get("foreign_engine"):
        yield "The stack shows Megatron, Unsloth or vLLM. The fixes are for plain PyTorch and transformers."
    if known.get("compile") and not known.keys() >= {"batch", "seq", "precision"}:
        yield "Compiling is slow, so only the likeliest settings were tried. Give --batch, --seq and --precision."
    if "lora" in known and not (facts.adapters or facts.job.lora or "lora" in settings):
        yield f"The stack shows LoRA adapters but not their rank, so {known['lora']} is assumed. Give --lora."
    if facts.adapters:
        yield f"The log's count of trainable parameters is assumed to mean {spell_options(facts.adapters)}."
    if facts.is_partly_trained and "lora" not in known:
        yield f"The run trained only {settings['trainable_parameters']:,} parameters. memfit trains all. Give --lora."
    if settings.keys() & {"parallel", "deepspeed"} and "devices" not in known:
        name = "FSDP" if settings.get("parallel") == "fsdp" else "DeepSpeed"
        yield f"The log shows {name} but not how many GPUs, so one is assumed, without it. Give --devices."
    elif setups.has_unknown_stage(settings, known) or str(known.get("parallel")).startswith("zero"):
        yield (
            "DeepSpeed is simulated with the config of transformers' docs. For other bucket sizes, simulate the "
            "script itself: memfit estimate --device D -- deepspeed train.py"
        )
    if "mesh" in settings and known.keys().isdisjoint(MESH_OPTIONS):
        yield "The stack shows a mesh but not its sizes. Give --devices, and --tensor-parallel or --context-parallel."
    if "global_tokens" in known and facts.job.global_tokens is None:
        yield "The stack shows global tokens but not how many, so one is assumed. Give --global-tokens."
