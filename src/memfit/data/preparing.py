"""From the user's flags to a Corpus. No weights are read, so bad data is reported before the model loads."""

from dataclasses import replace
from typing import Any

import torch

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.limits import MAX_GENERATED_TOKENS
from memfit.core.options import flag_name
from memfit.data.assembling import Assembly, assemble
from memfit.data.byte_tokenizer import SYMBOLS, is_byte_tokenizer
from memfit.data.cache import digest_of
from memfit.data.choosing import is_encoder, task_for
from memfit.data.corpus import Corpus, Progress
from memfit.data.isolation import prove_isolation
from memfit.data.pictures import load_image_processor
from memfit.data.portions import Portion
from memfit.data.raw_bytes import can_be_raw
from memfit.data.reading.sources import open_source
from memfit.data.setup import Setup
from memfit.data.tokenizer import complete_tokenizer, forget_truncation, load_tokenizer
from memfit.data.vocabulary import vocabulary_fields, vocabulary_size
from memfit.models.build import build_model
from memfit.models.config import count_global_tokens, make_config
from memfit.models.quantization import loading_precision
from memfit.models.sources import ModelSource
from memfit.tasks.task import choose_task
from memfit.training.checkpoints.record import Record

_EVAL_BATCH = 8
_LENGTHS = ("seq", "target_seq")


def prepare(options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress) -> Corpus:
    """`hub_id` is the folder or hub id of the model's own tokenizer, if it has one."""
    name = _data_name(options)
    data = open_source(name, options)
    portions = [Portion(name, data, is_evaluation=False, share=options.eval_share)]
    if options.eval_data:
        portions.append(Portion(options.eval_data, open_source(options.eval_data, options, "evaluation"), True))
        if not options.legacy_reading:
            _refuse_leaks(*portions)
    elif options.eval_share:
        portions.append(Portion(name, data, is_evaluation=True, share=options.eval_share))
    elif data.has_evaluation_split:
        portions.append(Portion(f"{name} (validation)", open_source(name, options, "evaluation"), True))
    corpus = _prepare(portions, options, job, source, hub_id, progress)
    if corpus.evaluation is None and data.has_only_test_split:
        note = (
            f"{name} has no validation split, and a test split must not pick the best checkpoint, so nothing is held "
            f"out. --eval-share holds some out, and `memfit evaluate OUTPUT --data {name}` scores the test split."
        )
        return replace(corpus, notes=(*corpus.notes, note))
    return corpus


def _refuse_leaks(training: Portion, held_out: Portion) -> None:
    if held_out.source.has_only_test_split:
        raise InputError(
            f"--eval-data {held_out.name} has no validation split, and a test split must not pick the best checkpoint. "
            f"Give --eval-share in its place, and score the test split with `memfit evaluate OUTPUT --data "
            f"{held_out.name}`."
        )
    trained, scored = ({path.resolve() for path in part.source.files} for part in (training, held_out))
    if trained != scored and (shared := trained & scored):  # The same data twice checks that a model can learn it.
        raise InputError(
            f"{min(shared)} is part of both --data and --eval-data, so it would be trained on and scored as held out. "
            "Move it out of the folder that should not have it."
        )


def as_recorded(options: Data, job: Job, record: Record) -> tuple[Data, Job]:
    """For resuming: the run's own way of reading its data, and its lengths where none are given."""
    lengths: dict[str, Any] = {name: getattr(job, name) or record.job[name] for name in _LENGTHS}
    return replace(options, legacy_reading=record.data.get("legacy_reading", True)), replace(job, **lengths)


def prepare_for_scoring(options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress) -> Corpus:
    """All of `options.data` is the evaluation, and the corpus's `training` too. Of splits, the validation is read."""
    name = _data_name(options)
    job = replace(job, task=choose_task(make_config(source, job), job.task))
    portion = Portion(name, open_source(name, options, "evaluation"), is_evaluation=True)
    return _prepare([portion], replace(options, packing=False), job, source, hub_id, progress)


def _data_name(options: Data) -> str:
    if not options.data:
        raise InputError("There is no data. Give --data a file, a folder or the name of a data set.")
    return options.data


def _prepare(
    portions: list[Portion], options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress
) -> Corpus:
    given = frozenset(flag_name(name) for name in _LENGTHS if getattr(job, name))
    job, notes = _with_task(portions[0], options, job, make_config(source, job), hub_id)
    if options.packing and job.task != "causal-lm":
        raise InputError(f"--packing is for causal-lm: {job.task} models cannot keep packed examples apart.")
    if job.task == "image-classification":
        if options.tokenizer or options.add_tokens:
            raise InputError("Images have no tokens. Leave --tokenizer and --add-tokens out.")
        model, job = _outline(source, job)
        preprocessor, said = load_image_processor(job, model.config, hub_id)
    else:
        preprocessor, job, said = _with_tokenizer(options, job, source, hub_id)
        model, job = _outline(source, job)
    if options.packing:
        prove_isolation(source, job, model)
    assembly = assemble(portions, Setup(options, job, model, preprocessor, progress, given))
    notes += said + assembly.notes
    for name in (name for name in _LENGTHS if getattr(assembly.job, name) != getattr(job, name)):
        flag, length = flag_name(name), getattr(assembly.job, name)
        notes.append(f"{flag} is {length:,}, the length of the longest example. Give a lower one to truncate.")
    job = assembly.job
    if job.seq:
        forget_truncation(preprocessor)
    if assembly.labels and not portions[0].is_evaluation:
        others = {name: value for name, value in job.set.items() if name not in ("id2label", "label2id")}
        job = replace(job, set=others | assembly.labels.config_fields(job, source.fields))
        notes.append(assembly.labels.note)
    if job.padding == "none" and assembly.examples[0].extent.is_padded:
        notes.append("The examples differ in length, so batches are padded in spite of --padding none.")
    evaluation = assembly.examples[-1] if portions[-1].is_evaluation else None
    if len(portions) > 1 and not options.eval_share and assembly.digests[0] == assembly.digests[1]:
        notes.append(f"{portions[1].name} has the very examples that are trained on, so its scores are not held out.")
    job = _for_extents(job, assembly)
    if evaluation:
        job = _for_evaluation(job, source)
    masking = options.mlm_probability if job.task == "masked-lm" else None
    fingerprint = digest_of(assembly.digests[0], options.packing, masking)
    held_out = digest_of(assembly.digests[-1], masking) if evaluation else None
    return Corpus(
        job, assembly.examples[0], evaluation, preprocessor, fingerprint, held_out, tuple(dict.fromkeys(notes))
    )


def _with_task(portion: Portion, options: Data, job: Job, config: Any, hub_id: str | None) -> tuple[Job, list[str]]:
    notes = []
    if job.task is None and _is_byte_level(portion, options, job, config, hub_id):
        job = replace(job, task="causal-lm")
    elif job.task is None:
        task, note = task_for(portion.name, portion.source, config)
        job = replace(job, task=task)
        notes.append(note)
    choose_task(config, job.task)
    if job.task == "causal-lm" and is_encoder(config) and not getattr(config, "is_encoder_decoder", False):
        job = replace(job, set={"is_decoder": True} | job.set)
        notes.append("The model is an encoder, which would see the tokens that it predicts, so is_decoder is set.")
    return job, notes


def _is_byte_level(portion: Portion, options: Data, job: Job, config: Any, hub_id: str | None) -> bool:
    """Then any file is text, whatever it looks like."""
    if not (can_be_raw(portion, options) and choose_task(config, None) == "causal-lm"):
        return False
    if options.tokenizer == BYTES:
        return True
    return getattr(config, "vocab_size", None) == SYMBOLS and is_byte_tokenizer(load_tokenizer(options, job, hub_id))


def _with_tokenizer(options: Data, job: Job, source: ModelSource, hub_id: str | None) -> tuple[Any, Job, list[str]]:
    tokenizer = load_tokenizer(options, job, hub_id)
    size = vocabulary_size(tokenizer)
    notes = complete_tokenizer(tokenizer, options, job)
    is_own = options.tokenizer in (None, hub_id) and options.tokenizer != BYTES
    fields = vocabulary_fields(make_config(source, job), job, tokenizer, is_own, vocabulary_size(tokenizer) > size)
    notes += [f"The embeddings are resized to {rows:,} tokens." for name, rows in fields.items() if "vocab" in name]
    return tokenizer, replace(job, set=job.set | fields), notes


def _outline(source: ModelSource, job: Job) -> tuple[Any, Job]:
    """The model with no weights, and the job with its lengths filled in."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        model, filled = build_model(source, replace(job, precision=loading_precision(job)), Recipe())
    return model, replace(filled, precision=job.precision)


def _for_extents(job: Job, assembly: Assembly) -> Job:
    if job.seq is None:
        return job
    extents = [examples.extent for examples in assembly.examples]
    if (global_tokens := count_global_tokens(job)) is not None:  # A count, so that it holds at the real length.
        job = replace(job, global_tokens=min(global_tokens, max(extent.seq or 0 for extent in extents)))
    return replace(job, padding="padded" if extents[0].is_padded else "none")


def _for_evaluation(job: Job, source: ModelSource) -> Job:
    if job.task == "seq2seq" and job.target_seq:
        tokens = job.eval_generate or min(job.target_seq, MAX_GENERATED_TOKENS)
        job = replace(job, eval_generate=tokens, eval_beams=job.eval_beams or source.fields.get("num_beams") or 1)
    return replace(job, eval_batch=job.eval_batch or _EVAL_BATCH)
