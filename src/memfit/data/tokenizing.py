"""Load the tokenizer, make the model's config agree with it, and hold what turning records into examples needs."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.data.records import Progress
from memfit.data.store import digest_of, grouped
from memfit.tasks.base.task import Task

BYTE_VALUES = 256
_PAD, _END = "\x00", "\x03"  # ASCII's NUL and "end of text". In a text they still stand for their own bytes.
_ADVICE = "Give --tokenizer a hub id, a folder with a saved tokenizer, or `bytes`."
_ROLES = ("bos", "eos", "pad", "sep", "cls", "mask")
_SPARE_ROWS = 1.05  # Embeddings are often rounded up past the tokenizer's size.
_SETTINGS = ("special_tokens_map", "chat_template", "truncation_side", "split_special_tokens", "src_lang", "tgt_lang")
_PIECE_CHARACTERS = 2**16
_TOKENS_AT_A_CUT = 64  # More than a cut inside a word can add or change.
# The examples of running text follow these groups, and a checkpoint's fingerprint follows the examples.
GROUP_RECORDS, GROUP_CHARACTERS = 256, 2**18


@dataclass(frozen=True)
class Setup:
    options: Data
    job: Job
    task: Task
    model: Any
    """On the meta device: it has the structure and the config, and no weights."""
    tokenizer: Any
    """Or the image processor."""
    progress: Progress
    given_lengths: frozenset[str]
    """Of --seq and --target-seq, those that the user gave. Only they may truncate."""
    is_evaluation: bool = False

    @property
    def seq(self) -> int:
        assert self.job.seq is not None
        return self.job.seq

    @property
    def masks_tokens(self) -> bool:
        return self.task.data_format == "masked-text"

    def ids(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens. Encodings that outlive the next call fragment the heap, and slow each call."""
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def clipped(self, text: str, tokens: int, side: Literal["right", "left"] = "right") -> str:
        """Enough of it to give over `tokens`. Tokenizing takes some 150 bytes of RAM for each character."""
        for start in range(0, len(text) - _PIECE_CHARACTERS, _PIECE_CHARACTERS):
            stop = start + _PIECE_CHARACTERS
            piece = text[start:stop] if side == "right" else text[len(text) - stop : len(text) - start]
            tokens -= len(self.ids([piece])[0]) - _TOKENS_AT_A_CUT
            if tokens < 0:
                return text[:stop] if side == "right" else text[-stop:]
        return text

    @functools.cached_property
    def takes_token_types(self) -> bool:
        has_table = (getattr(self.model.config, "type_vocab_size", None) or 0) > 1
        return has_table and "token_type_ids" in self.tokenizer.model_input_names

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = probe["input_ids"], probe["special_tokens_mask"]
        if 0 not in is_special:
            return [], []
        return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]

    @property
    def ending(self) -> list[int]:
        """What follows a text that the model is to learn to stop after."""
        return self.frame[1] or ([] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id])


def characters(record: Any) -> int:
    return sum(len(field) for field in record if isinstance(field, str))


def in_groups(records: Iterable[Any]) -> Iterator[list[Any]]:
    """Enough at a time to keep the tokenizer's threads busy, and few enough to bound its RAM."""
    return grouped(records, GROUP_RECORDS, GROUP_CHARACTERS, characters)


def load_tokenizer(options: Data, job: Job, hub_id: str | None, ends_texts: bool) -> Any:
    name = options.tokenizer or hub_id
    if name is None:
        raise InputError(f"{job.model} has no tokenizer of its own. {_ADVICE}")
    if name == BYTES:
        return byte_tokenizer(ends_texts)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            str(Path(name).expanduser()) if name.startswith("~") else name,
            revision=job.revision if name == hub_id else None,
            trust_remote_code=job.trust_remote_code,
        )
    except Exception as error:
        raise InputError(f"No tokenizer can be loaded from {name}. {_ADVICE} {summarise(error)}") from error
    # From a folder with only a config, transformers makes a tokenizer of special tokens and a word mark at most.
    if len(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(tokenizer.all_special_tokens)) < 2:
        raise InputError(f"{name} holds no tokenizer. {_ADVICE}")
    return tokenizer


def byte_tokenizer(ends_texts: bool) -> Any:
    """Its 256 ids are the bytes, in a form that transformers saves and loads."""
    backend = Tokenizer(models.BPE(_byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    if ends_texts:
        backend.post_processor = processors.TemplateProcessing(
            single=["$A", _END], pair=["$A", _END, "$B:1", f"{_END}:1"], special_tokens=[(_END, ord(_END))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, eos_token=_END, model_input_names=["input_ids", "attention_mask"]
    )


def is_byte_tokenizer(tokenizer: Any) -> bool:
    return len(tokenizer) == BYTE_VALUES and tokenizer.get_vocab() == _byte_vocabulary()


def _byte_vocabulary() -> dict[str, int]:
    """GPT-2's spelling of bytes, which ByteLevel expects: those that print as themselves, the rest from U+0100 on."""
    unprintable = [byte for byte in range(BYTE_VALUES) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    spelling = {byte: chr(BYTE_VALUES + place) for place, byte in enumerate(unprintable)}
    spelling |= {ord(_PAD): _PAD, ord(_END): _END}
    return {spelling.get(byte, chr(byte)): byte for byte in range(BYTE_VALUES)}


def forget_truncation(tokenizer: Any) -> None:
    """A fast tokenizer keeps the limits of its last call, and would be saved with them."""
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()


def identity(tokenizer: Any) -> str:
    """Changes with whatever changes the ids of a text."""
    forget_truncation(tokenizer)
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    )
    return digest_of(type(tokenizer).__name__, rules, [getattr(tokenizer, name, None) for name in _SETTINGS])


def prepare_tokenizer(
    options: Data, job: Job, task: Task, config: Any, hub_id: str | None
) -> tuple[Any, dict[str, Any], list[str]]:
    """With the tokens that the user and the task need. Also returns overrides for `Job.set`, and notes."""
    tokenizer, notes = load_tokenizer(options, job, hub_id, ends_texts=not task.is_causal), []
    known = tokenizer.get_vocab()
    tokenizer.add_tokens(list(options.add_tokens))
    if old := [token for token in options.add_tokens if token in known]:
        notes.append(f"--add-tokens: the tokenizer already has {', '.join(old)}.")
    if task.data_format == "masked-text" and tokenizer.mask_token is None:
        tokenizer.add_special_tokens({"mask_token": "[MASK]"})
        notes.append("The tokenizer has no mask token, so [MASK] is added.")
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
        notes.append(f"The tokenizer has no padding token, so {tokenizer.pad_token} pads. Padding is never scored.")
    is_own = options.tokenizer in (None, hub_id) and options.tokenizer != BYTES
    fields = _config_fields(config, job, task, tokenizer, is_own, max(known.values()) + 1)
    notes += [f"The embeddings are resized to {rows:,} tokens." for name, rows in fields.items() if "vocab" in name]
    return tokenizer, fields, notes


def _config_fields(config: Any, job: Job, task: Task, tokenizer: Any, is_own: bool, old_size: int) -> dict[str, Any]:
    """`is_own`: the model was made for this tokenizer. `old_size` is that before tokens were added."""
    text_config = config if hasattr(config, "vocab_size") else config.get_text_config()
    prefix = next((f"{name}." for name, part in vars(config).items() if part is text_config), "")
    fields: dict[str, Any] = {}
    size, rows = max(tokenizer.get_vocab().values()) + 1, getattr(text_config, "vocab_size", None)
    if rows is None:
        return fields
    if f"{prefix}vocab_size" in job.set:
        if size > rows:
            raise InputError(f"--set vocab_size={rows} is less than the tokenizer's {size:,} tokens. Leave it out.")
    elif (size > rows and (size > old_size or not is_own)) or (rows > size * _SPARE_ROWS and not is_own):
        fields["vocab_size"] = rows = size
    if not is_own:
        fields |= _special_ids(text_config, tokenizer, rows)
    has_decoder = "target_seq" in task.lengths
    if task.finds_end_by_padding or has_decoder:  # These models find padding by its id.
        fields["pad_token_id"] = tokenizer.pad_token_id
    if has_decoder and getattr(text_config, "decoder_start_token_id", 0) is None:
        fields["decoder_start_token_id"] = tokenizer.pad_token_id
    return {
        prefix + name: value
        for name, value in fields.items()
        if hasattr(text_config, name) and getattr(text_config, name) != value and prefix + name not in job.set
    }


def _special_ids(config: Any, tokenizer: Any, rows: int) -> dict[str, Any]:
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in _ROLES}
    ids["eos"] = ids["sep"] if ids["eos"] is None else ids["eos"]
    fields: dict[str, Any] = {}
    for role, new in ids.items():
        old = getattr(config, f"{role}_token_id", None)
        if old is None or (isinstance(old, list) and new in old and max(old) < rows):
            continue
        # The padding's embedding is never trained, and the end of a text must be.
        is_shared_padding = role == "pad" and new == ids["eos"]
        if not (is_shared_padding and 0 <= old < rows):
            fields[f"{role}_token_id"] = None if is_shared_padding else new
    if (start := getattr(config, "decoder_start_token_id", None)) is not None:
        roles = [role for role in _ROLES if getattr(config, f"{role}_token_id", None) == start]
        fields["decoder_start_token_id"] = next((ids[role] for role in roles if ids[role] is not None), ids["pad"])
    return fields
