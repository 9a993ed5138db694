"""From the user's flags to a Corpus. No weights are read, so bad data is reported before the model loads."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import transformers

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.core.limits import MAX_GENERATED_TOKENS
from memfit.core.options import flag_name
from memfit.data import tokenizing
from memfit.data.batches import Examples, Rows
from memfit.data.chat_templates import give_plain_template
from memfit.data.formats import ANY_FORMAT, FORMATS, Encoder, format_of
from memfit.data.images import Images, load_image_processor
from memfit.data.labels import labels_for_scoring, labels_for_training
from memfit.data.packing import Packed, prove_isolation
from memfit.data.records import DESCRIPTIONS, Chat, LabelledImage, LabelledText, Notes, Pair, Progress, Question, Text
from memfit.data.sources import Source, open_source
from memfit.data.store import Example, Store, cached_store, digest_of
from memfit.data.text import Blocks, encode_stream, open_bytes
from memfit.data.tokenizing import Setup, is_byte_tokenizer
from memfit.models.config import make_config
from memfit.models.positions import count_global_tokens, longest_seq, longest_target
from memfit.models.sources import ModelSource
from memfit.tasks.base.resolve import resolve
from memfit.tasks.base.task import Task, choose_task, inferable_tasks

_EVAL_BATCH = 8
_LENGTHS = ("seq", "target_seq")
_MOST_TOKENS = 2**17
"""The longest sequence length that is taken from the data."""
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_NOT_IN_KEY = {"data", "eval_data", "eval_share", "mlm_probability", "packing", "tokenizer"}


@dataclass(frozen=True)
class Corpus:
    job: Job
    """With its task and lengths filled in, and under `set` what the data decides: labels, vocabulary and padding."""
    training: Examples
    evaluation: Examples | None
    preprocessor: Any
    """The tokenizer or image processor, which is saved with the model."""
    fingerprint: str
    """Changes with the training examples, and not with where their file lies or how it was saved."""
    evaluation_fingerprint: str | None
    notes: tuple[str, ...]
    """Whatever was inferred, skipped or truncated."""


def prepare(options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress) -> Corpus:
    """`hub_id` is the folder or hub id of the model's own tokenizer, if it has one."""
    data = _open_data(options, is_evaluation=False)
    splits = [_Split(data.name, data, share=options.eval_share)]
    if options.eval_data:
        splits.append(_Split(options.eval_data, open_source(options.eval_data, options, is_evaluation=True), True))
        if not options.legacy_reading:
            _refuse_leaks(data, splits[1].source)
    elif options.eval_share:
        splits.append(_Split(f"{data.name} (held out)", data, True, options.eval_share))
    elif data.has_evaluation_split():
        splits.append(_Split(f"{data.name} (validation)", _open_data(options, is_evaluation=True), True))
    corpus = _prepare(splits, options, job, source, hub_id, progress)
    if corpus.evaluation is None and data.held_out == "test":
        note = (
            f"{data.name} has no validation split, and a test split must not pick the best checkpoint, so nothing is "
            f"held out. --eval-share holds some out, and `memfit evaluate OUTPUT --data {data.name}` scores the test "
            "split."
        )
        return replace(corpus, notes=(*corpus.notes, note))
    return corpus


def prepare_for_scoring(options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress) -> Corpus:
    """All of `options.data` is the evaluation, and the corpus's `training` too. Of splits, the validation is read."""
    data = _open_data(options, is_evaluation=True)
    job = replace(job, task=choose_task(make_config(source, job), job.task).name)
    return _prepare([_Split(data.name, data, True)], replace(options, packing=False), job, source, hub_id, progress)


def _open_data(options: Data, is_evaluation: bool) -> Source:
    if not options.data:
        raise InputError("There is no data. Give --data a file, a folder or the name of a data set.")
    return open_source(options.data, options, is_evaluation)


def _refuse_leaks(training: Source, held_out: Source) -> None:
    if held_out.held_out == "test":
        raise InputError(
            f"--eval-data {held_out.name} has no validation split, and a test split must not pick the best checkpoint. "
            f"Give --eval-share in its place, and score the test split with `memfit evaluate OUTPUT --data "
            f"{held_out.name}`."
        )
    trained, scored = ({file.path.resolve() for file in source.files} for source in (training, held_out))
    if trained != scored and (shared := trained & scored):  # The same data twice checks that a model can learn it.
        raise InputError(
            f"{min(shared)} is part of both --data and --eval-data, so it would be trained on and scored as held out. "
            "Move it out of the folder that should not have it."
        )


@dataclass(frozen=True)
class _Split:
    title: str
    source: Source
    is_evaluation: bool = False
    share: float | None = None
    """Of the source's records, those that are held out. The split is either them or the others."""

    def is_raw(self, options: Data) -> bool:
        """Whether a byte-level model takes its bytes: it is one file, and no flag asks for its rows."""
        wants_rows = options.line_by_line or options.text_column or options.label_column or options.packing
        return not wants_rows and Path(self.source.name).is_file()

    def store(self, encoder: Encoder, setup: Setup) -> Store:
        setup, job = replace(setup, is_evaluation=self.is_evaluation), setup.job
        notes = Notes(self.title, setup.options.refuses_unusable)

        def examples() -> Iterator[Example]:
            example = None
            for example in encoder(self._records(setup, notes), setup, notes):
                yield example
            if example is None and notes.examples:
                raise InputError(" ".join([f"No example of {self.title} is left.", *notes.sentences()]))
            if example is None:
                raise InputError(f"{self.source.name} is too small to hold a share out. Leave --eval-share out.")

        key = {
            "content": self.source.signature(),
            "place": (self.title, Path(self.source.name).resolve()),  # Notes and images name their files.
            "split": (self.share, self.is_evaluation),
            "encoder": (encoder.__name__, transformers.__version__),
            "options": {name: value for name, value in asdict(setup.options).items() if name not in _NOT_IN_KEY},
            "job": (job.task, job.global_tokens is None, setup.model.config.model_type),
            "lengths": None if encoder is encode_stream else (job.seq, job.target_seq, sorted(setup.given_lengths)),
            "tokenizer": job.seq and (tokenizing.identity(setup.tokenizer), setup.takes_token_types),
        }
        store = cached_store(key, examples(), notes.facts)
        rows = getattr(setup.model.config.get_text_config(), "vocab_size", None) if job.seq else None
        if rows is not None and (highest := store.facts["highest_id"]) >= rows:
            raise InputError(
                f"{self.title} gives the token {highest:,}, and the model has embeddings for {rows:,}. "
                f"Add --set vocab_size={len(setup.tokenizer)}, or choose another --tokenizer."
            )
        return store

    def _records(self, setup: Setup, notes: Notes) -> Iterator[Any]:
        activity, unit, context = f"{'Tokenizing' if setup.job.seq else 'Checking'} {self.title}", -1, None
        setup.progress(activity, 0, self.source.progress()[1])
        for group in tokenizing.in_groups(self.source.records(format_of(setup.task), notes)):
            for record in group:
                # A context's questions stay together, or evaluation would be on text that was trained on.
                unit += not isinstance(record, Question) or record.context != context
                context = record.context if isinstance(record, Question) else None
                # Multiples of the golden ratio are even and have no period, which is fair to any order of labels.
                if self.share is None or (unit * _GOLDEN_RATIO % 1 < self.share) == self.is_evaluation:
                    notes.examples += 1
                    yield record
            setup.progress(activity, *self.source.progress())
        setup.progress(activity, *self.source.progress())


def _prepare(
    splits: list[_Split], options: Data, job: Job, source: ModelSource, hub_id: str | None, progress: Progress
) -> Corpus:
    notes: list[str] = []
    task = _choose_task(splits[0], options, job, make_config(source, job), hub_id, notes)
    setup = _set_up(options, replace(job, task=task.name), task, source, hub_id, progress, notes)
    is_bytes = task.data_format == "causal-text" and is_byte_tokenizer(setup.tokenizer)
    are_raw = [is_bytes and split.is_raw(options) for split in splits]
    kinds = [Text if raw else split.source.kind(format_of(task)) for split, raw in zip(splits, are_raw, strict=True)]
    _check_options(kinds[0], setup)
    if Text not in kinds or options.line_by_line:
        examples, job = _rows(splits, kinds, setup, source, notes)
    elif set(kinds) == {Text}:
        examples, job = (
            [_blocks(split, raw, setup, notes) for split, raw in zip(splits, are_raw, strict=True)],
            setup.job,
        )
    else:
        names = " and ".join(split.title for split in splits)
        raise InputError(f"Only one of {names} is plain text. Give --eval-data the form of --data.")

    training, evaluation = examples[0], examples[-1] if splits[-1].is_evaluation else None
    if len(splits) > 1 and not options.eval_share and training.digest == examples[1].digest:
        notes.append(f"{splits[1].title} has the same examples as are trained on, so its scores are not held out.")
    if job.seq:
        tokenizing.forget_truncation(setup.tokenizer)
        if job.padding == "none" and training.extent.is_padded:
            notes.append("The examples differ in length, so batches are padded in spite of --padding none.")
        if (count := count_global_tokens(job)) is not None:  # A count, so that it holds at the real length.
            job = replace(job, global_tokens=min(count, max(one.extent.seq or 0 for one in examples)))
        job = replace(job, padding="padded" if training.extent.is_padded else "none")
    if evaluation:
        job = replace(job, eval_batch=job.eval_batch or _EVAL_BATCH)
    if evaluation and job.target_seq:
        tokens = job.eval_generate or min(job.target_seq, MAX_GENERATED_TOKENS)
        job = replace(job, eval_generate=tokens, eval_beams=job.eval_beams or source.fields.get("num_beams") or 1)
    masking = options.mlm_probability if setup.masks_tokens else None
    fingerprint = digest_of(training.digest, options.packing, masking)
    held_out = digest_of(evaluation.digest, masking) if evaluation else None
    return Corpus(job, training, evaluation, setup.tokenizer, fingerprint, held_out, tuple(dict.fromkeys(notes)))


def _choose_task(split: _Split, options: Data, job: Job, config: Any, hub_id: str | None, notes: list[str]) -> Task:
    """Without --task, from what the data holds and which heads the model has."""
    usual = choose_task(config, job.task)
    may_be_raw = usual.data_format == "causal-text" and split.is_raw(options)
    if job.task or (may_be_raw and _is_byte_level(options, job, config, hub_id)):
        return usual
    try:
        kind = split.source.kind(ANY_FORMAT)
    except InputError:
        split.source.kind(format_of(usual))  # Columns that say nothing by themselves may serve the model's own task.
        notes.append(f"The task is {usual.name}, the model's own. --task chooses another.")
        return usual
    possible = _tasks_for(kind, config)
    if not possible and kind in (Pair, Question) and _tasks_for(LabelledText, config) and _holds_classes(split.source):
        kind, possible = LabelledText, _tasks_for(LabelledText, config)
    if not possible:
        raise InputError(
            f"{split.title} holds {DESCRIPTIONS[kind]}, which {config.model_type} models cannot be trained on: that "
            f"takes {' or '.join(task.name for task in _tasks_for(kind))}. Choose another model, or give --task and "
            "name the columns to read it another way."
        )
    task = usual if usual in possible else possible[0]
    notes.append(f"The task is {task.name}, since {split.title} holds {DESCRIPTIONS[kind]}. --task chooses another.")
    return task


def _is_byte_level(options: Data, job: Job, config: Any, hub_id: str | None) -> bool:
    """Then any file is text, whatever it looks like."""
    may_be = options.tokenizer == BYTES or getattr(config, "vocab_size", None) == tokenizing.BYTE_VALUES
    return may_be and is_byte_tokenizer(tokenizing.load_tokenizer(options, job, hub_id, ends_texts=False))


def _tasks_for(kind: type, config: Any = None) -> list[Task]:
    formats = [name for name, format in FORMATS.items() if kind in format.kinds]
    tasks = [task for name in formats for task in inferable_tasks() if task.data_format == name]
    if config is None:
        return tasks
    has_encoder = _is_encoder(config) or getattr(config, "is_encoder_decoder", False)
    return [task for task in tasks if task.suits(config) and not (task.is_causal and has_encoder)]


def _is_encoder(config: Any) -> bool:
    """BERT's family has a causal head, but attends both ways unless its config says that it is a decoder."""
    is_masked = any(task.data_format == "masked-text" and task.suits(config) for task in inferable_tasks())
    return is_masked and getattr(config, "is_decoder", None) is False


def _holds_classes(source: Source) -> bool:
    """By its name, a column that --label-column gives may be a target. Labels repeat, and translations do not."""
    try:
        records: Iterator[Any] = source.records(FORMATS["labelled-text"], Notes())
    except InputError:
        return False
    labels = [record.label for record in islice(records, 1000)]
    return len(set(labels)) <= len(labels) / 2


def _set_up(
    options: Data, job: Job, task: Task, source: ModelSource, hub_id: str | None, progress: Progress, notes: list[str]
) -> Setup:
    given = frozenset(flag_name(name) for name in _LENGTHS if getattr(job, name))
    has_images, config = LabelledImage in format_of(task).kinds, make_config(source, job)
    if options.packing and task.data_format != "causal-text":
        raise InputError(f"--packing is for causal-lm: {task.name} models cannot keep packed examples apart.")
    if has_images and (options.tokenizer or options.add_tokens):
        raise InputError("Images have no tokens. Leave --tokenizer and --add-tokens out.")
    if task.is_causal and _is_encoder(config) and not getattr(config, "is_encoder_decoder", False):
        job = replace(job, set={"is_decoder": True} | job.set)
        notes.append("The model is an encoder, which would see the tokens that it predicts, so is_decoder is set.")
    if not has_images:
        preprocessor, fields, said = tokenizing.prepare_tokenizer(options, job, task, config, hub_id)
        job = replace(job, set=job.set | fields)
    resolved = resolve(source, job)
    # Not the whole of `resolved.job`: checkpoints hold this one, and a resumed run must give the same.
    job = replace(job, eval_beams=resolved.job.eval_beams, **resolved.lengths)
    if has_images:
        preprocessor, said = load_image_processor(job, resolved.outline.config, hub_id)
    if options.packing:
        prove_isolation(source, job, resolved.outline)
    notes += said
    return Setup(options, job, task, resolved.outline, preprocessor, progress, given)


def _check_options(kind: type, setup: Setup) -> None:
    options, job = setup.options, setup.job
    if options.packing and kind is Text and not options.line_by_line:
        raise InputError("Plain text already fills its blocks. Leave --packing out, or add --line-by-line.")
    if options.stride and kind is not Question:
        raise InputError("--stride splits the contexts of questions, and this data has none. Leave it out.")
    if options.prefix and not job.target_seq:
        raise InputError(f"--prefix is for seq2seq, not {job.task}. Leave it out.")
    are_pairs = kind in (LabelledText, Question) and not job.target_seq
    if job.seq and job.seq < (least := setup.tokenizer.num_special_tokens_to_add(pair=are_pairs) + 2):
        raise InputError(f"--seq {job.seq} leaves no room for the text. Give at least {least}.")


def _blocks(split: _Split, is_raw: bool, setup: Setup, notes: list[str]) -> Examples:
    """A share is held out from the end, so that no block or window lies in both splits."""
    source = split.source
    if is_raw:
        stream = open_bytes(source.files[0], source.signature(), setup)
    else:
        stream = _Split(source.name if split.share else split.title, source).store(encode_stream, setup)
        notes += stream.facts["notes"]
    span = range(stream.token_count)
    if split.share:
        cut = max(0, len(span) - max(2, round(len(span) * split.share)))
        span = span[cut:] if split.is_evaluation else span[:cut]
    blocks = Blocks(split.title, stream, span, replace(setup, is_evaluation=split.is_evaluation))
    notes.append(blocks.note)
    return blocks


def _rows(
    splits: list[_Split], kinds: list[Any], setup: Setup, source: ModelSource, notes: list[str]
) -> tuple[list[Examples], Job]:
    """The examples of each split, and the job with the lengths and the labels that they need."""
    if Chat in kinds and not setup.tokenizer.chat_template:
        notes.append(give_plain_template(setup))
    if kinds[0] is Pair and setup.task.is_causal:
        form = "go through the chat template" if setup.tokenizer.chat_template else "are joined as they are"
        notes.append(f"Prompts and completions {form}. The loss is on the completions.")
    stores, job = _tokenize_whole(splits, kinds, setup, notes)
    setup = replace(setup, job=job)
    if format_of(setup.task).has_labels:
        labels = (labels_for_scoring if splits[0].is_evaluation else labels_for_training)(stores, setup)
        if not splits[0].is_evaluation:
            others = {name: value for name, value in job.set.items() if name not in ("id2label", "label2id")}
            job = replace(job, set=others | labels.config_fields("num_labels" in source.fields | job.set))
            notes.append(labels.note)
        return [(Images if kinds[0] is LabelledImage else Rows)(one, setup, labels.tensor) for one in stores], job
    examples: list[Examples] = [Rows(store, setup) for store in stores]
    if setup.options.packing:
        examples[0] = packed = Packed(stores[0], setup)
        notes.append(packed.note)
    return examples, job


def _tokenize_whole(splits: list[_Split], kinds: list[Any], setup: Setup, notes: list[str]) -> tuple[list[Store], Job]:
    """A length that the user did not give truncates nothing: it grows to that of the longest example."""
    job, encoders = setup.job, format_of(setup.task).kinds
    lengths = {"target_seq": ("target_ids", longest_target)}
    if Question not in kinds:  # Contexts are split into windows.
        lengths["seq"] = "input_ids", longest_seq
    limits: dict[str, Any] = {
        name: min(longest(job, setup.model) or _MOST_TOKENS, _MOST_TOKENS)
        for name, (_, longest) in lengths.items()
        if getattr(job, name) and flag_name(name) not in setup.given_lengths
    }
    roomy = replace(setup, job=replace(job, **limits))
    stores = [split.store(encoders[kind][1], roomy) for split, kind in zip(splits, kinds, strict=True)]
    notes += [note for store in stores for note in store.facts["notes"]]
    for name, limit in limits.items():
        flag = flag_name(name)
        for where in filter(None, (store.facts["truncated"].get(flag) for store in stores)):
            cause = "the model has positions for" if limit < _MOST_TOKENS else "memfit takes by default"
            more = "a larger one with --extend-positions" if limit < _MOST_TOKENS else "a larger one"
            raise InputError(
                f"{where}: the example is longer than the {limit:,} tokens that {cause}. Give {flag} {limit} to "
                f"truncate such examples, or {more}."
            )
        if (length := max(store.longest[lengths[name][0]] for store in stores)) > getattr(job, name):
            job = replace(job, **dict[str, Any]({name: length}))
            notes.append(f"{flag} is {length:,}, the length of the longest example. Give a lower one to truncate.")
    return stores, job
