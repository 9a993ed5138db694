"""Several examples in each row.

A packed batch has no attention mask. Its positions start again at each example, and transformers builds from them a
mask that keeps the examples apart. `isolation.py` proves that for the model at hand.
"""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from memfit.data.cache import cached_store
from memfit.data.collating import padded
from memfit.data.corpus import Extent
from memfit.data.setup import Setup
from memfit.data.store import Array, Row, Store
from memfit.tasks.batches import IGNORED_LABEL, Batch

_EXAMPLES_AT_ONCE = 4096


class Packed:
    def __init__(self, examples: Store, setup: Setup) -> None:
        self._examples, self._pad = examples, setup.tokenizer.pad_token_id
        self._rows = cached_store(("packed", examples.digest, setup.seq), lambda: _best_fit(examples, setup))
        self._width = setup.seq
        filled = len(examples.values("input_ids")) / (len(self) * self._width)
        self.note = f"{len(examples):,} examples are packed into {len(self):,} rows, which are {filled:.0%} full."

    @property
    def extent(self) -> Extent:
        return Extent(self._width, None, is_padded=True)

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        rows = [[self._example(member) for member in self._rows.get("members", index).tolist()] for index in indices]
        return packed_batch(rows, self._pad, self._width)

    def _example(self, index: int) -> tuple[Array, Array]:
        ids = self._examples.get("input_ids", index)
        if "is_answer" not in self._examples:
            return ids, ids
        return ids, np.where(self._examples.get("is_answer", index), ids, IGNORED_LABEL)


def packed_batch(rows: Sequence[Sequence[tuple[Array, Array]]], pad: int, width: int) -> Batch:
    """Each row is its examples' ids and labels. The padding is like one more example, with no labels."""
    ids, labels, positions = [], [], []
    for row in rows:
        lengths = [len(example) for example, _ in row]
        ids.append(np.concatenate([example for example, _ in row]))
        labels.append(np.concatenate([part for _, scored in row for part in ([IGNORED_LABEL], scored[1:])]))
        positions.append(np.concatenate([np.arange(length) for length in (*lengths, width - sum(lengths))]))
    return {
        "input_ids": padded(ids, pad, width),
        "position_ids": padded(positions, 0, width),
        "labels": padded(labels, IGNORED_LABEL, width),
    }


def _best_fit(examples: Store, setup: Setup) -> Iterator[Row]:
    """Longest first, each into the fullest row that has room. No example is split."""
    for first in range(0, len(examples), _EXAMPLES_AT_ONCE):
        indices = range(first, min(first + _EXAMPLES_AT_ONCE, len(examples)))
        lengths = {index: len(examples.get("input_ids", index)) for index in indices}
        rows: list[list[int]] = []
        rooms: list[tuple[int, int]] = []
        for index in sorted(indices, key=lambda index: -lengths[index]):
            if (place := bisect.bisect_left(rooms, (lengths[index], 0))) == len(rooms):
                rooms.append((setup.seq, len(rows)))
                rows.append([])
            room, row = rooms.pop(place)
            rows[row].append(index)
            bisect.insort(rooms, (room - lengths[index], row))
        setup.progress("Packing", indices.stop, len(examples))
        yield from ({"members": row} for row in rows)
