"""What a resumed run may change, and what it may not."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from memfit.core.data import Data
from memfit.core.errors import InputError
from memfit.core.job import MESH_OPTIONS, Job, Recipe, default_optimizer_impl
from memfit.core.options import flag_name
from memfit.models.pretrained import difference
from memfit.models.sources import ModelSource, find_model
from memfit.training.checkpoints.record import Record

# These move memory or scores, and not what is learned.
_FREE_IN_JOB = "model revision resume padding keep_outputs keep_previous_output trust_remote_code"
_FREE_IN_JOB += " eval_batch eval_examples eval_generate eval_beams"
_FIXED_IN_SCHEDULE = "lr", "warmup", "lr_schedule", "weight_decay", "seed", "from_scratch"
_IN_GLOBAL_BATCH = "batch", "grad_accum", "devices", "parallel", "replicas", *MESH_OPTIONS
_DEFAULT_KNOBS = {"attention": "sdpa", "loss": "plain", "checkpoint_mode": "full", "schedule": "1f1b"}
_INTERVALS = "save_every", "save_limit", "eval_every"


def as_recorded(source: ModelSource, job: Job, data: Data, saved: Record) -> tuple[ModelSource, Job, Data]:
    """A resumed run keeps its commit and its rules for reading data, and its lengths and beams where none are given."""
    kept = ["seq", "target_seq", "eval_beams"] if job.eval_generate else ["seq", "target_seq"]
    job = replace(job, **{name: getattr(job, name) or saved.job[name] for name in kept})
    return _at_recorded_commit(source, saved), job, replace(data, legacy_reading=saved.data["legacy_reading"])


def _at_recorded_commit(source: ModelSource, saved: Record) -> ModelSource:
    """A branch may have moved since. Only another --revision asks for another commit."""
    commit, hub_id = saved.job.get("revision"), source.location or source.hub_id
    is_same = hub_id == saved.model_location and source.revision in (None, saved.asked_revision)
    if not (commit and hub_id and is_same) or commit == source.commit:
        return source
    pinned = replace(find_model(hub_id, commit), revision=saved.asked_revision)
    return pinned.without_checkpointing() if source.leaves_checkpointing else pinned


def resumed(checkpoint: Path, saved: Record, asked: Record, has_diverged: bool, note: Callable[[str], None]) -> Record:
    """The run that is asked for, standing where the saved one stood."""
    is_slowed = has_diverged and asked.schedule["lr"] < saved.schedule["lr"]
    changes = list(_differences(saved.schedule, asked.schedule, ("lr",))) if is_slowed else []
    rate = {"lr": asked.schedule["lr"]} if is_slowed else {}
    changes += _allowed_changes(replace(saved, schedule=saved.schedule | rate), asked)
    note(f"Resuming from {checkpoint}" + (f", with changes: {'; '.join(changes)}." if changes else "."))
    is_alike = (saved.recipe, saved.device) == (asked.recipe, asked.device)
    micro_batch = saved.micro_batch if is_alike else asked.micro_batch
    kept = {name: getattr(saved, name) for name in ("step", "scaler", "scores", "base_fingerprint")}
    return replace(asked, micro_batch=micro_batch, **kept)


def _allowed_changes(saved: Record, asked: Record) -> list[str]:
    """Raises, showing each difference, if the run would no longer be the same training."""
    if refused := list(_refused(saved, asked)):
        lines = "".join(f"\n  {line}" for line in refused)
        start = "the checkpoint, after `memfit merge`," if saved.job["lora"] else "the checkpoint"
        raise InputError(
            f"--resume cannot change the job or its data. Since checkpoint-{saved.step}:{lines}\n"
            f"Undo that, or start a new run with another --output, which may take {start} as its model."
        )
    if asked.total_steps < saved.step:
        raise InputError(
            f"The run is at step {saved.step:,}, past the {asked.total_steps:,} steps now asked for. "
            f"Give --steps {saved.step} or more."
        )
    changes = [
        *_differences(_chosen_knobs(saved), _chosen_knobs(asked)),
        *_differences(saved.schedule, asked.schedule, _INTERVALS),
    ]
    if saved.device != asked.device:
        changes.append(f"the device was {saved.device} and is now {asked.device}")
    if saved.total_steps != asked.total_steps:
        changes.append(
            f"the total was {saved.total_steps:,} steps and is now {asked.total_steps:,}, which the rate follows"
        )
    return changes


def _refused(saved: Record, asked: Record) -> Iterator[str]:
    same_place = saved.model_location is not None and saved.model_location == asked.model_location
    if change := difference(saved.model_fingerprint, asked.model_fingerprint):
        was = saved.model_location or saved.job["model"]
        commit = f" at --revision {saved.job['revision']}" if saved.job["revision"] else ""
        yield f"the model was {was}{commit}, and {asked.job['model']} now has {change}"
    elif not saved.model_fingerprint and saved.job["model"] != asked.job["model"] and not same_place:
        yield f"the model was {saved.job['model']} and is now {asked.job['model']}"
    yield from _differences(saved.job, asked.job, tuple(name for name in asked.job if name not in _FREE_IN_JOB.split()))
    yield from _differences(saved.schedule, asked.schedule, _FIXED_IN_SCHEDULE)
    yield from _differences(saved.data, asked.data, ("mlm_probability",))
    before, now = _batching(saved), _batching(asked)
    if before.global_batch != now.global_batch:
        accumulation, left_over = divmod(before.global_batch, now.batch * now.copies)
        remedy = (
            "choose a --batch and --devices that divide it" if left_over else f"--grad-accum {accumulation} keeps it"
        )
        yield f"the global batch was {before.global_batch} and is now {now.global_batch} ({remedy})"
    if saved.data_fingerprint != asked.data_fingerprint:
        options = ", ".join(_differences(saved.data, asked.data)) or f"{asked.data['data']} has changed"
        yield f"the training examples differ ({options})"
    elif saved.scores:  # They choose the best checkpoint, so all must be of one kind.
        yield from _differences(
            saved.job, asked.job, ("eval_generate", "eval_beams") if asked.evaluation_fingerprint else ()
        )
        flags = list(_differences(saved.data, asked.data, ("eval_data", "eval_share")))
        if saved.evaluation_fingerprint != asked.evaluation_fingerprint if saved.evaluation_fingerprint else flags:
            options = ", ".join(flags) or f"{asked.data['eval_data'] or asked.data['data']} has changed"
            yield f"the held-out examples differ, so their scores would not compare ({options})"


def _batching(record: Record) -> Recipe:
    return Recipe(**{name: value for name, value in record.recipe.items() if name in _IN_GLOBAL_BATCH})


def _chosen_knobs(record: Record) -> dict[str, Any]:
    """A plan spells out defaults that flags leave unsaid, which is no change."""
    impl = default_optimizer_impl(record.job["optimizer"], on_cpu=record.device == "cpu")
    defaults = _DEFAULT_KNOBS | {"optimizer_impl": impl}
    knobs = {name: value for name, value in record.recipe.items() if name not in ("partition", "no_cudnn_attention")}
    return {name: None if value == defaults.get(name) else value for name, value in knobs.items()}


def _differences(before: dict[str, Any], now: dict[str, Any], names: tuple[str, ...] | None = None) -> Iterator[str]:
    """A field that a later memfit has added is not in an older checkpoint, and counts only once it is set."""
    for name in now if names is None else names:
        has_changed = before[name] != now[name] if name in before else bool(now[name])
        if has_changed:
            yield f"{flag_name(name)} was {_spell(before.get(name))} and is now {_spell(now[name])}"


def _spell(value: Any) -> str:
    if value is None or value is False or value in ("", [], {}):
        return "not given"
    return "given" if value is True else str(value)
