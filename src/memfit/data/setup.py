"""What turning records into examples depends on."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from memfit.core.data import Data
from memfit.core.job import Job
from memfit.data.corpus import Progress

_PIECE_CHARACTERS = 2**16
_TOKENS_AT_A_CUT = 64  # More than a cut inside a word can add or change.


@dataclass(frozen=True)
class Setup:
    options: Data
    job: Job
    model: Any
    """On the meta device: it has the structure and the config, and no weights."""
    preprocessor: Any
    progress: Progress
    given_lengths: frozenset[str] = frozenset()
    """Of --seq and --target-seq, those that the user gave. Only they may truncate."""

    @property
    def tokenizer(self) -> Any:
        return self.preprocessor

    @property
    def seq(self) -> int:
        assert self.job.seq is not None
        return self.job.seq

    @property
    def pixel_dtype(self) -> torch.dtype:
        return self.model.dtype

    def clipped(self, text: str, tokens: int, side: Literal["right", "left"] = "right") -> str:
        """Enough of it to give over `tokens`. Tokenizing takes some 150 bytes of RAM for each character."""
        for start in range(0, len(text) - _PIECE_CHARACTERS, _PIECE_CHARACTERS):
            stop = start + _PIECE_CHARACTERS
            piece = text[start:stop] if side == "right" else text[len(text) - stop : len(text) - start]
            tokens -= (
                len(self.tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - _TOKENS_AT_A_CUT
            )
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
