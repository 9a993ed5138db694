"""`memfit evaluate`: score a model, or each checkpoint of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.options import flag_name
from memfit.core.run import Observer, Score
from memfit.core.xla import XLA, recipe_for_xla
from memfit.data.preparing import Corpus, prepare, prepare_for_scoring
from memfit.models.pretrained import Start
from memfit.models.sources import find_model
from memfit.training.assembly import Origin, assemble, find_origin, quiet_libraries
from memfit.training.checkpoints.files import ADAPTER_CONFIG
from memfit.training.checkpoints.folder import checkpoints_in
from memfit.training.checkpoints.record import Record
from memfit.training.devices import probe
from memfit.training.saved import base_of, record_of, refuse_unfinished
from memfit.training.scoring import evaluate

Options = dict[str, Any]

_DECIDE_ROWS = "text_column", "pair_column", "label_column", "skip_unusable", "line_by_line"


def score_models(
    model: str, checkpoints: bool, options: tuple[Options, Options, Options], device: str | None, observer: Observer
) -> list[Score]:
    """`options` are those given for the Job, the Recipe and the Data. The run's own fill in the rest."""
    names = [model]
    if checkpoints:
        names = [str(path) for path in checkpoints_in(Path(model).expanduser())]
        if not names:
            raise InputError(
                f"{model} has no checkpoint-N folders. Give a run's output folder, or leave --checkpoints out."
            )
    with quiet_libraries(), torch.random.fork_rng(devices=[]):
        return [_score(name, options, device, observer, is_first=name == names[0]) for name in names]


def _score(
    name: str, options: tuple[Options, Options, Options], device: str | None, observer: Observer, is_first: bool
) -> Score:
    folder = Path(name).expanduser()
    refuse_unfinished(folder)
    record = record_of(folder)
    has_adapters = (folder / ADAPTER_CONFIG).is_file()
    if has_adapters and record is None:
        raise InputError(f"{name} holds adapters that memfit did not train. Fold them in first, with `memfit merge`.")
    job_options, recipe_options, data_options = options
    job, recipe, data = _settings(name, record, job_options, recipe_options, data_options)
    if device == XLA:
        recipe = recipe_for_xla(job, recipe)
    if has_adapters and job.revision:
        raise InputError(f"--revision is for a model on the hub, and {name} knows its base's. Leave it out.")
    origin = base_of(folder, record) if has_adapters else find_origin(name, find_model(name, job.revision), True)
    job = replace(job, revision=origin.source.commit)
    if not origin.has_weights:
        raise InputError(f"{name} has no weights to score. Train it first.")
    tokenizer = str(folder) if record else origin.tokenizer_location
    if data.data is None and data.eval_data:
        data, data_options = replace(data, data=data.eval_data, eval_data=None), {"data": data.eval_data}
    if data.data is None:
        raise InputError("Give the data to score it on, with --data.")
    # Otherwise the run's own held-out part is found as the run found it.
    read = prepare_for_scoring if _scores_whole_file(record, data_options) else prepare
    if record:
        _require_own_files(data, data_options)
    corpus = read(data, job, origin.source, tokenizer, observer.progress)
    if corpus.evaluation is None:
        raise InputError(f"The run in {name} held no data out. Give the data to score it on, with --data.")
    if record and is_first:
        _check_held_out(name, record, origin, data, data_options, observer)
    for note in corpus.notes if is_first else ():
        observer.note(note)
    hardware = probe(device)

    def warn(start: Start) -> None:
        if start.new_weights:
            observer.note(f"{name} lacks {len(start.new_weights)} of this task's weights, so they are random.")

    workload = assemble(origin, corpus.job, recipe, hardware, folder if has_adapters else None, warn)
    metrics = evaluate(workload.model, corpus, workload.recipe, torch.device(hardware.torch_name), observer.progress)
    return Score(name, record.step if record else None, metrics)


def _require_own_files(data: Data, given: Options) -> None:
    """memfit.json has only their last names, which start with a dot where they were not found."""
    if "data" not in given and (data.data or "").startswith("./") and not Path(data.data or "").exists():
        share = f" and --eval-share {data.eval_share}" if data.eval_share else ""
        raise InputError(f"The run's {Path(data.data or '').name} cannot be found. Give it with --data{share}.")


def _check_held_out(name: str, record: Record, origin: Origin, data: Data, given: Options, observer: Observer) -> None:
    """Rows are held out by their position, so in a file that has changed they may be rows that were trained on."""

    def as_trained(file: str | None, **options: Any) -> Corpus:
        job, _, own = _settings(name, record, {}, {}, options)
        return prepare(replace(own, data=file), job, origin.source, str(Path(name).expanduser()), observer.progress)

    if given.get("eval_data"):
        return
    trained_on, scored = Path(record.data["data"]), Path(data.resolved().data or "")
    is_own = scored == trained_on or (scored.name == trained_on.name and not trained_on.exists())
    uses_own_eval_data = not given.keys() & {"data", "eval_share"} and not record.data["eval_share"]
    if uses_own_eval_data and record.evaluation_fingerprint and trained_on.exists():
        # Its fingerprint is of the examples as the run prepared them, which takes the training data too.
        corpus = as_trained(record.data["data"], eval_data=record.data["eval_data"])
        if corpus.evaluation_fingerprint != record.evaluation_fingerprint:
            raise InputError("The run's held-out data has changed. To score a file as it is now, give it with --data.")
    if _scores_whole_file(record, given):
        if is_own and scored.is_file():
            observer.note(f"The run trained on {data.data}, so these are not the scores of held-out data.")
        return
    if not is_own:
        if data.eval_share:
            observer.note(f"{data.data} is not the run's file. Any of the run's rows in it may have been trained on.")
        return
    instead = "or give other data, alone, with --data"
    if (data.eval_share or 0) > (share := record.data["eval_share"] or 0):
        fix = f"Give --eval-share {share} or less, {instead}" if share else "Give other data, alone, with --data"
        raise InputError(f"--eval-share {data.eval_share} would score rows that the run trained on. {fix}.")
    changed = [flag_name(key) for key in _DECIDE_ROWS if key in given and given[key] != record.data.get(key)]
    if changed and (data.skip_unusable or data.legacy_reading or "--line-by-line" in changed):
        raise InputError(f"With {changed[0]}, rows that the run trained on may be held out. Leave it out, {instead}.")
    if as_trained(data.data, eval_share=share or None, encoding=data.encoding).fingerprint != record.data_fingerprint:
        raise InputError(
            f"{data.data} has changed since the run, so rows that it trained on may now be held out. "
            f"Put it back as it was, {instead}."
        )


def _scores_whole_file(record: Record | None, data: Options) -> bool:
    """The one that is given, or else the run's --eval-data. With a flag that holds data out, only that is scored."""
    if data.get("eval_share") or data.get("eval_data"):
        return False
    return bool(data.get("data")) or (record is not None and record.data["eval_data"] is not None)


def _settings(
    name: str, record: Record | None, job: Options, recipe: Options, data: Options
) -> tuple[Job, Recipe, Data]:
    if record is not None:
        # The saved config already holds what --set changed. The labels are repeated, so that the data cannot redo them.
        labels = {name: value for name, value in record.job["set"].items() if "label" in name or name == "problem_type"}
        job = record.job | {"set": labels, "resume": False, "revision": None} | job
        recipe = {"attention": record.recipe["attention"], "loss": record.recipe.get("loss")} | recipe
        own = record.data | {"add_tokens": (), "tokenizer": BYTES if record.data["tokenizer"] == BYTES else None}
        if _scores_whole_file(record, data):
            own |= {"data": own["eval_data"], "eval_data": None, "eval_share": None}
        elif data.keys() & {"eval_share", "eval_data"}:
            own |= {"eval_data": None, "eval_share": None}
        data = own | data
    job = job | {"model": name}
    return Job(**job), Recipe(**recipe), Data(**data)
