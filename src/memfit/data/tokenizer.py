"""Load the tokenizer, and give it the tokens that the task needs."""

from pathlib import Path
from typing import Any

import transformers

from memfit.core.data import BYTES, Data
from memfit.core.errors import InputError, summarise
from memfit.core.job import Job
from memfit.data.byte_tokenizer import byte_tokenizer
from memfit.data.cache import digest_of

_ADVICE = "Give --tokenizer a hub id, a folder with a saved tokenizer, or `bytes`."


def load_tokenizer(options: Data, job: Job, hub_id: str | None) -> Any:
    name = options.tokenizer or hub_id
    if name is None:
        raise InputError(f"{job.model} has no tokenizer of its own. {_ADVICE}")
    if name == BYTES:
        return byte_tokenizer(ends_texts=job.task != "causal-lm")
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


def complete_tokenizer(tokenizer: Any, options: Data, job: Job) -> list[str]:
    """Add what the user asks for and what the task cannot do without. Returns notes."""
    notes = []
    if options.add_tokens:
        known = tokenizer.get_vocab()
        tokenizer.add_tokens(list(options.add_tokens))
        if old := [token for token in options.add_tokens if token in known]:
            notes.append(f"--add-tokens: the tokenizer already has {', '.join(old)}.")
    if job.task == "masked-lm" and tokenizer.mask_token is None:
        tokenizer.add_special_tokens({"mask_token": "[MASK]"})
        notes.append("The tokenizer has no mask token, so [MASK] is added.")
    if tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
        notes.append(f"The tokenizer has no padding token, so {tokenizer.pad_token} pads. Padding is never scored.")
    return notes


def forget_truncation(tokenizer: Any) -> None:
    """A fast tokenizer keeps the limits of its last call, and would be saved with them."""
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()


def identity(tokenizer: Any) -> str:
    """Changes with whatever changes the ids of a text."""
    forget_truncation(tokenizer)
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else (tokenizer.get_vocab(), tokenizer.init_kwargs)
    )
    settings = (
        "special_tokens_map",
        "chat_template",
        "truncation_side",
        "split_special_tokens",
        "src_lang",
        "tgt_lang",
    )
    return digest_of(type(tokenizer).__name__, rules, [getattr(tokenizer, name, None) for name in settings])
