"""Turn rows of ids into a batch: padding, masks and the labels of a language model."""

from collections.abc import Sequence

import numpy as np
import torch

from memfit.data.setup import Setup
from memfit.data.store import Array
from memfit.models.config import count_global_tokens
from memfit.tasks.batches import IGNORED_LABEL, Batch

_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1  # Of the hidden tokens, as in BERT (Devlin et al. 2019). The rest stay.


def generator(seed: int, index: int) -> np.random.Generator:
    """An example's own, so that neither its batch nor earlier ones change it."""
    return np.random.default_rng([seed % 2**64, index])


def padded(rows: Sequence[Array], filler: int, width: int | None = None) -> torch.Tensor:
    table = np.full((len(rows), width or max(map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def inputs(rows: Sequence[Array], setup: Setup, has_mask: bool, width: int | None = None) -> Batch:
    """Padding goes on the right, whichever side the tokenizer prefers for generation."""
    batch = {"input_ids": padded(rows, setup.tokenizer.pad_token_id, width)}
    places = torch.arange(batch["input_ids"].shape[1])
    is_real = places < torch.tensor([len(row) for row in rows])[:, None]
    if has_mask:
        batch["attention_mask"] = is_real.long()
    if (global_tokens := count_global_tokens(setup.job)) is not None:
        batch["global_attention_mask"] = (is_real & (places < global_tokens)).long()
    return batch


class LanguageCollator:
    """Labels every token for causal-lm, and hides some for masked-lm."""

    def __init__(self, setup: Setup, has_mask: bool) -> None:
        self._setup, self._has_mask = setup, has_mask
        if setup.job.task == "masked-lm":
            self._special = np.array(setup.tokenizer.all_special_ids)
            self._ordinary = np.setdiff1d(list(setup.tokenizer.get_vocab().values()), self._special)

    def __call__(self, rows: Sequence[Array], indices: Sequence[int], seed: int) -> Batch:
        labels = rows
        if self._setup.job.task == "masked-lm":
            pairs = [self._hide(row, generator(seed, index)) for row, index in zip(rows, indices, strict=True)]
            rows, labels = zip(*pairs, strict=True)
        return inputs(rows, self._setup, self._has_mask) | {"labels": padded(labels, IGNORED_LABEL)}

    def _hide(self, row: Array, random: np.random.Generator) -> tuple[Array, Array]:
        ids = row.astype(np.int64)
        draws, fates = random.random((2, len(ids)))
        draws[np.isin(ids, self._special)] += 1
        is_hidden = draws < self._setup.options.mlm_probability
        is_hidden[draws.argmin()] = True  # A batch with nothing hidden has no loss.
        labels = np.where(is_hidden, ids, IGNORED_LABEL)
        ids[is_hidden & (fates < _MASKED_SHARE)] = self._setup.tokenizer.mask_token_id
        is_replaced = is_hidden & (fates >= 1 - _RANDOM_SHARE)
        ids[is_replaced] = random.choice(self._ordinary, int(is_replaced.sum()))
        return ids, labels
