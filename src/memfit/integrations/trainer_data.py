"""The longest batches of a Trainer's data, through its own collator, and whether longer ones may follow."""

import copy
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers import Trainer

from memfit.core.errors import InputError
from memfit.core.units import round_up
from memfit.integrations.checking import internals
from memfit.integrations.watching.longest import SCAN_SECONDS, collate, find_longest

Batch = Mapping[str, Any]

_ROWS = 2  # With one, a collator that joins rows would pass for one that pads them.
# Rows that are packed, or cut, pile up at their limit. So many batches, and such a share of them, show one.
_BATCHES_AT_LIMIT, _SHARE_AT_LIMIT = 100, 0.05


@dataclass(frozen=True)
class Reading:
    batches: list[Batch]
    examples: int | None
    """None for a stream whose end was not reached."""
    doubt: str | None = None
    """Why longer rows may follow."""
    limit: int = 0
    """The length at which the trainer cuts the rows that were not read."""


def read_data(trainer: Trainer, data: Any) -> Reading:
    """The run's random state, and its place in a stream, are left as they were."""
    with torch.random.fork_rng(devices=[]):
        dataset, collator = internals.as_trainer_reads(trainer, data)
        examples = len(dataset) if hasattr(dataset, "__len__") else None
        if isinstance(dataset, IterableDataset):
            try:
                dataset = copy.deepcopy(dataset)
            except TypeError:  # It holds a generator or an open file, and what is read here is gone.
                first = _checked(collator(rows := list(itertools.islice(dataset, _ROWS))), len(rows))
                return Reading([first], examples, "The stream can be read only once, and its first batch is now spent.")
            return _scan(trainer, DataLoader(dataset, _ROWS, collate_fn=list), collator, examples, [])
        loader = DataLoader(dataset, _ROWS, sampler=RandomSampler(dataset), collate_fn=collator)
        search = find_longest(loader)
        found = [_checked(collate(loader, rows), len(rows)) for rows in search.batches or [[0, len(dataset) - 1]]]
        if search.scanned >= search.examples and search.examples in (0, examples):
            return Reading(found, examples)
        return _scan(trainer, DataLoader(dataset, _ROWS, shuffle=True, collate_fn=list), collator, examples, found)


def _scan(
    trainer: Trainer, groups: Iterable[list[Any]], collator: Any, examples: int | None, found: list[Batch]
) -> Reading:
    args, limit, deadline = trainer.args, _limit(trainer.args), time.monotonic() + SCAN_SECONDS
    trained_on = args.max_steps * args.per_device_train_batch_size * args.gradient_accumulation_steps
    longest: dict[str, Batch] = {}
    widths: dict[str, Counter[int]] = {}
    count = 0
    for number, rows in enumerate(groups, start=1):
        batch = _checked(collator(rows), len(rows))
        count += len(rows)
        for name, width in _widths(batch).items():
            seen = widths.setdefault(name, Counter())
            if not seen[width] and width >= max(seen, default=0):
                longest[name] = batch
            seen[width] += 1
        is_late = time.monotonic() > deadline
        if is_late or (number % _BATCHES_AT_LIMIT == 0 and (limit or 0 < trained_on <= count)):
            enough = max(_BATCHES_AT_LIMIT, _SHARE_AT_LIMIT * number)
            is_cut = all(seen[max(seen)] >= enough for seen in widths.values())
            if limit or is_cut:
                return Reading([*found, *longest.values()], examples, limit=limit)
            if is_late:
                doubt = f"Only {count:,} examples could be read in {SCAN_SECONDS} s, and longer ones may follow."
                return Reading([*found, *longest.values()], examples, doubt)
    if not longest:
        raise InputError("The trainer's data has no batch of tensors, so its lengths are unknown.")
    return Reading([*found, *longest.values()], count)


def _limit(args: Any) -> int:
    """TRL's trainers cut or pack their data to `max_length`, unless they are told to leave it as it is."""
    is_trl = any(each.__module__.startswith("trl.") for each in type(args).__mro__)
    if not is_trl or (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return 0
    return round_up(getattr(args, "max_length", None) or 0, getattr(args, "pad_to_multiple_of", None) or 1)


def _widths(batch: Any) -> dict[str, int]:
    tensors = batch.items() if isinstance(batch, Mapping) else ()
    return {name: tensor.shape[-1] for name, tensor in tensors if torch.is_tensor(tensor) and tensor.dim() > 1}


def _checked(batch: Any, examples: int) -> Batch:
    rows = len(batch["input_ids"]) if isinstance(batch, Mapping) and "input_ids" in batch else examples
    if rows != examples:  # As DPO's pairs do, or rows that are joined into one.
        raise InputError(f"The trainer's collator makes {rows} rows of {examples} examples, which no plan covers.")
    return batch
