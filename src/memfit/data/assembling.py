"""Make the training and evaluation examples of each task from their portions of the data."""

from dataclasses import dataclass, field, replace
from typing import Any

from memfit.core.errors import InputError
from memfit.core.job import Job
from memfit.core.options import flag_name
from memfit.data.blocks import Blocks, encode_text
from memfit.data.byte_tokenizer import is_byte_tokenizer
from memfit.data.chats import encode_chats, ensure_template
from memfit.data.corpus import Examples
from memfit.data.labels import Labels, labels_for_scoring, labels_for_training
from memfit.data.packing import Packed
from memfit.data.pictures import Pictures, encode_pictures
from memfit.data.portions import Encoder, Portion
from memfit.data.questions import encode_questions, encode_scored_questions
from memfit.data.raw_bytes import can_be_raw, open_raw
from memfit.data.records import Chat, Labelled, Pair, Picture, Question, Text
from memfit.data.rows import Rows
from memfit.data.sentences import encode_labelled, encode_lines, encode_pairs
from memfit.data.setup import Setup
from memfit.data.store import Store
from memfit.models.config import longest_seq

_MOST_TOKENS = 2**17
"""The longest sequence length that is taken from the data."""


@dataclass
class Assembly:
    """One set of examples for each portion."""

    job: Job
    """With the lengths that the examples need."""
    examples: list[Examples] = field(default_factory=list)
    digests: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    labels: Labels | None = None


def assemble(portions: list[Portion], setup: Setup) -> Assembly:
    kinds: list[type] = [Text if _is_raw(part, setup) else part.source.kind(setup.job.task) for part in portions]
    are_blocks = [kind is Text and not setup.options.line_by_line for kind in kinds]
    _check_options(kinds[0], setup)
    if all(are_blocks):
        return _running_text(portions, setup)
    if any(are_blocks):
        raise InputError(
            f"Only one of {portions[0].name} and {portions[1].name} is plain text. Give --eval-data the form of --data."
        )
    notes = ensure_template(setup) if Chat in kinds else []
    stores, setup = _uncut_stores(portions, kinds, setup)
    assembly = Assembly(setup.job, notes=notes)
    if kinds[0] in (Labelled, Picture):
        assembly.labels = _labels(portions, stores, setup)
    if kinds[0] is Pair and setup.job.task == "causal-lm":
        form = "go through the chat template" if setup.tokenizer.chat_template else "are joined as they are"
        assembly.notes.append(f"Prompts and completions {form}. The loss is on the completions.")
    for portion, store in zip(portions, stores, strict=True):
        _check_ids(store, portion, setup)
        assembly.digests.append(store.digest)
        assembly.notes += store.facts["notes"]
        if assembly.labels and kinds[0] is Picture:
            assembly.examples.append(Pictures(store, setup, assembly.labels))
        elif setup.options.packing and not portion.is_evaluation:
            assembly.examples.append(packed := Packed(store, setup))
            assembly.notes.append(packed.note)
        else:
            assembly.examples.append(Rows(store, setup, assembly.labels))
    return assembly


def _uncut_stores(portions: list[Portion], kinds: list[type], setup: Setup) -> tuple[list[Store], Setup]:
    """A length that the user did not give grows to that of the longest example. Also returns the setup that has it."""
    job, model = setup.job, setup.model
    # Only for seq2seq does `longest_seq` leave the decoder's positions out.
    tasks: dict[str, Any] = {"seq": job.task, "target_seq": "sequence-classification"}
    columns = {"target_seq": "target_ids"} | ({} if Question in kinds else {"seq": "input_ids"})  # Contexts are split.
    limits: dict[str, Any] = {
        name: min(longest_seq(replace(job, task=tasks[name]), model.config, model) or _MOST_TOKENS, _MOST_TOKENS)
        for name in columns
        if getattr(job, name) and flag_name(name) not in setup.given_lengths
    }
    roomy = replace(setup, job=replace(job, **limits))
    stores = [part.store(_encoder(kind, part, setup), roomy) for part, kind in zip(portions, kinds, strict=True)]
    for name, limit in limits.items():
        flag = flag_name(name)
        for where in filter(None, (store.facts["cuts"].get(flag) for store in stores)):
            cause = "the model has positions for" if limit < _MOST_TOKENS else "memfit takes unless it is told"
            more = "a larger one with --extend-positions" if limit < _MOST_TOKENS else "a larger one"
            raise InputError(
                f"{where}: the example is longer than the {limit:,} tokens that {cause}. Give {flag} {limit} to "
                f"truncate such examples, or {more}."
            )
    lengths: dict[str, Any] = {
        name: max(getattr(job, name), *(store.longest[columns[name]] for store in stores)) for name in limits
    }
    return stores, replace(setup, job=replace(job, **lengths))


def _running_text(portions: list[Portion], setup: Setup) -> Assembly:
    """A share is held out from the end, so that no block or window lies in both."""
    assembly = Assembly(setup.job)
    for portion in portions:
        if _is_raw(portion, setup):
            stream, digest = open_raw(portion, setup.progress)
        else:
            whole = Portion(portion.name, portion.source, is_evaluation=False)
            store = whole.store(encode_text, setup, depends_on_lengths=False)
            _check_ids(store, portion, setup)
            stream, digest = store.values("input_ids"), store.digest
            assembly.notes += store.facts["notes"]
        span = range(len(stream))
        if portion.share:
            cut = max(0, len(span) - max(2, round(len(span) * portion.share)))
            span = span[cut:] if portion.is_evaluation else span[:cut]
        blocks = Blocks(portion.title, stream, span, setup, portion.is_evaluation)
        assembly.examples.append(blocks)
        assembly.digests.append((digest, len(span)))
        assembly.notes.append(blocks.note)
    return assembly


def _is_raw(portion: Portion, setup: Setup) -> bool:
    return setup.job.task == "causal-lm" and can_be_raw(portion, setup.options) and is_byte_tokenizer(setup.tokenizer)


def _encoder(kind: type, portion: Portion, setup: Setup) -> Encoder:
    encoders: dict[type, Encoder] = {
        Text: encode_lines,
        Chat: encode_chats,
        Pair: encode_pairs if setup.job.task == "seq2seq" else encode_chats,
        Labelled: encode_labelled,
        Question: encode_scored_questions if portion.is_evaluation else encode_questions,
        Picture: encode_pictures,
    }
    return encoders[kind]


def _labels(portions: list[Portion], stores: list[Store], setup: Setup) -> Labels:
    if portions[0].is_evaluation:
        return labels_for_scoring(stores[0], setup.model.config)
    evaluation = stores[1] if len(stores) > 1 else None
    return labels_for_training(stores[0], evaluation, bool(portions[0].share), setup)


def _check_options(kind: type, setup: Setup) -> None:
    options, task = setup.options, setup.job.task
    if options.packing and kind is Text and not options.line_by_line:
        raise InputError(
            "Plain text already fills its blocks. Leave --packing out, or add --line-by-line to pack lines."
        )
    if options.stride and kind is not Question:
        raise InputError("--stride splits the contexts of questions, and this data has none. Leave it out.")
    if options.prefix and task != "seq2seq":
        raise InputError(f"--prefix is for seq2seq, not {task}. Leave it out.")
    if kind is not Picture:
        pairs = kind in (Labelled, Question) and task != "seq2seq"
        least = setup.tokenizer.num_special_tokens_to_add(pair=pairs) + 2
        if setup.seq < least:
            raise InputError(f"--seq {setup.seq} leaves no room for the text. Give at least {least}.")


def _check_ids(store: Store, portion: Portion, setup: Setup) -> None:
    rows = getattr(setup.model.config.get_text_config(), "vocab_size", None) if setup.job.seq else None
    if rows is not None and store.highest_id >= rows:
        raise InputError(
            f"{portion.name} gives the token {store.highest_id:,}, and the model has embeddings for {rows:,}. "
            f"Add --set vocab_size={len(setup.tokenizer)}, or choose another --tokenizer."
        )
