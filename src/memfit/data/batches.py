"""Examples as the training loop sees them, and turning their ids into a batch: padding, masks and labels."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from memfit.data.store import Array, Store
from memfit.data.tokenizing import Setup
from memfit.models.positions import count_global_tokens
from memfit.tasks.base.batches import IGNORED_LABEL, Batch, Extent

LabelTensor = Callable[[list[str]], torch.Tensor]
_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1  # Of the hidden tokens, as in BERT (Devlin et al. 2019). The rest stay.


class Examples:
    extent: Extent
    digest: Any
    """Changes with the examples, and not with where their file lies or how it was saved."""
    is_bytes = False

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        """The model's inputs and labels, on the host.

        Whatever is random in an example depends only on `seed` and its index, never on the rest of the batch or on a
        global generator. So a resumed run, or one with another micro-batch, sees the same data.
        """
        raise NotImplementedError

    def reference(self, index: int) -> dict[str, Any]:
        """What a scorer compares the model's answer with."""
        return {}


class Rows(Examples):
    """One stored example each, padded to the longest of their batch. The store's columns say what the labels are."""

    def __init__(self, store: Store, setup: Setup, labels: LabelTensor | None = None) -> None:
        self._store, self._setup, self._labels = store, setup, labels
        self._collate = LanguageCollator(setup, has_mask=True)
        self.extent = Extent(store.longest["input_ids"], store.longest.get("target_ids"), is_padded=True)
        self.digest = store.digest

    def __len__(self) -> int:
        return len(self._store)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        def column(name: str) -> list[Array]:
            return [store.get(name, index) for index in indices]

        store, width = self._store, None
        if "target_ids" in store:
            labels = self.targets(column("target_ids"))
        elif "span" in store:
            # An answer's softmax runs over the padding too. One width keeps the loss the same at any micro-batch.
            width, (starts, ends) = self.extent.seq, padded(column("span"), 0).T.contiguous()
            labels = {"start_positions": starts, "end_positions": ends}
        elif self._labels:
            labels = {"labels": self._labels([store.text("label", index) for index in indices])}
        else:
            batch = self._collate(column("input_ids"), indices, seed)
            if "is_answer" in store:
                batch["labels"][padded(column("is_answer"), 0) == 0] = IGNORED_LABEL
            return batch
        types = {"token_type_ids": padded(column("types"), 0, width)} if "types" in store else {}
        return _inputs(column("input_ids"), self._setup, has_mask=True, width=width) | types | labels

    def targets(self, rows: Sequence[Array]) -> Batch:
        labels, model = padded(rows, IGNORED_LABEL), self._setup.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts from the target's last token.
            return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels.clone()), "labels": labels}
        pad = self._setup.tokenizer.pad_token_id
        start = getattr(model.config, "decoder_start_token_id", None)
        shifted = labels.roll(1, dims=1)
        shifted[:, 0] = pad if start is None else start
        return {"decoder_input_ids": shifted.masked_fill(shifted == IGNORED_LABEL, pad), "labels": labels}

    def reference(self, index: int) -> dict[str, Any]:
        if "scoring" in self._store:
            offsets = self._store.get("offsets", index).reshape(-1, 2)
            return json.loads(self._store.text("scoring", index)) | {"offsets": offsets}
        return {"text": self._store.text("reference", index)} if "reference" in self._store else {}


class LanguageCollator:
    """Labels every token for a causal model, and hides some for a masked one."""

    def __init__(self, setup: Setup, has_mask: bool) -> None:
        self._setup, self._has_mask = setup, has_mask
        if setup.masks_tokens:
            self._special = np.array(setup.tokenizer.all_special_ids)
            self._ordinary = np.setdiff1d(list(setup.tokenizer.get_vocab().values()), self._special)

    def __call__(self, rows: Sequence[Array], indices: Sequence[int], seed: int) -> Batch:
        labels = rows
        if self._setup.masks_tokens:
            pairs = [self._hide(row, generator(seed, index)) for row, index in zip(rows, indices, strict=True)]
            rows, labels = zip(*pairs, strict=True)
        return _inputs(rows, self._setup, self._has_mask) | {"labels": padded(labels, IGNORED_LABEL)}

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


def generator(seed: int, index: int) -> np.random.Generator:
    """An example's own, so that neither its batch nor earlier ones change it."""
    return np.random.default_rng([seed % 2**64, index])


def padded(rows: Sequence[Array], filler: int, width: int | None = None) -> torch.Tensor:
    table = np.full((len(rows), width or max(map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def _inputs(rows: Sequence[Array], setup: Setup, has_mask: bool, width: int | None = None) -> Batch:
    """Padding goes on the right, whichever side the tokenizer prefers for generation."""
    batch = {"input_ids": padded(rows, setup.tokenizer.pad_token_id, width)}
    places = torch.arange(batch["input_ids"].shape[1])
    is_real = places < torch.tensor([len(row) for row in rows])[:, None]
    if has_mask:
        batch["attention_mask"] = is_real.long()
    if (global_tokens := count_global_tokens(setup.job)) is not None:
        batch["global_attention_mask"] = (is_real & (places < global_tokens)).long()
    return batch
