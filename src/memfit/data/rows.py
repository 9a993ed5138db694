"""Examples that are one stored row each, padded to the longest of their batch."""

from collections.abc import Sequence

import numpy as np
import torch

from memfit.data.collating import LanguageCollator, inputs, padded
from memfit.data.corpus import Extent
from memfit.data.labels import Labels
from memfit.data.setup import Setup
from memfit.data.store import Array, Store
from memfit.tasks.batches import IGNORED_LABEL, Batch


class Rows:
    def __init__(self, store: Store, setup: Setup, labels: Labels | None = None) -> None:
        self.store, self._setup, self._labels = store, setup, labels
        self._collate = LanguageCollator(setup, has_mask=True)

    @property
    def extent(self) -> Extent:
        return Extent(self.store.longest["input_ids"], self.store.longest.get("target_ids"), is_padded=True)

    def __len__(self) -> int:
        return len(self.store)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        task, rows = self._setup.job.task, self._column("input_ids", indices)
        if task in ("causal-lm", "masked-lm"):
            batch = self._collate(rows, indices, seed)
            if "is_answer" in self.store:
                batch["labels"][padded(self._column("is_answer", indices), 0) == 0] = IGNORED_LABEL
            return batch
        # An answer's softmax runs over the padding too. One width keeps the loss the same at any micro-batch.
        width = self.extent.seq if task == "question-answering" else None
        batch = inputs(rows, self._setup, has_mask=True, width=width)
        if "types" in self.store:
            batch["token_type_ids"] = padded(self._column("types", indices), 0, width)
        if task == "question-answering":
            spans = torch.from_numpy(np.stack(self._column("span", indices), axis=1).astype(np.int64))
            return batch | {"start_positions": spans[0], "end_positions": spans[1]}
        if task == "seq2seq":
            return batch | self.targets(self._column("target_ids", indices))
        assert self._labels is not None
        return batch | {"labels": self._labels.tensor([self.store.text("label", index) for index in indices])}

    def targets(self, rows: Sequence[Array]) -> Batch:
        labels, model = padded(rows, IGNORED_LABEL), self._setup.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts from the target's last token.
            return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels.clone()), "labels": labels}
        pad = self._setup.tokenizer.pad_token_id
        start = getattr(model.config, "decoder_start_token_id", None)
        shifted = labels.roll(1, dims=1)
        shifted[:, 0] = pad if start is None else start
        return {"decoder_input_ids": shifted.masked_fill(shifted == IGNORED_LABEL, pad), "labels": labels}

    def _column(self, name: str, indices: Sequence[int]) -> list[Array]:
        return [self.store.get(name, index) for index in indices]
