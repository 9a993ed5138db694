"""The records that make one set of examples, and their rows, tokenized once."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from memfit.core.errors import InputError
from memfit.data.cache import cached_store
from memfit.data.records import Labelled, Picture, Question, Record
from memfit.data.setup import Setup
from memfit.data.store import Row, Store
from memfit.data.tally import Tally
from memfit.data.tokenizer import identity

Encoder = Callable[[Iterable[Any], Setup, Tally], Iterator[Row]]
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_GROUP_RECORDS = 256
_GROUP_CHARACTERS = 2**18
_NOT_IN_KEY = {"data", "eval_data", "eval_share", "mlm_probability", "packing", "tokenizer"}


@dataclass(frozen=True)
class Portion:
    name: str
    source: Any
    is_evaluation: bool
    share: float | None = None
    """Of the source's records, those that are held out. The portion is either them or the others."""

    @property
    def title(self) -> str:
        return f"{self.name} (held out)" if self.share and self.is_evaluation else self.name

    def store(self, encoder: Encoder, setup: Setup, depends_on_lengths: bool = True) -> Store:
        tally, job = Tally(setup.options.refuses_unusable), setup.job

        def facts() -> dict[str, Any]:
            found = tally.facts(self.title)
            return found | {"notes": [*self.source.notes, *found["notes"]], "label_names": self.source.label_names}

        key = {
            "content": self.source.signature(),
            "place": (self.name, Path(self.name).resolve()),  # Notes and images name their files.
            "portion": (self.share, self.is_evaluation),
            "encoder": (encoder.__name__, transformers.__version__),
            "options": {k: v for k, v in dataclasses.asdict(setup.options).items() if k not in _NOT_IN_KEY},
            "job": (job.task, job.global_tokens is None, setup.model.config.model_type),
            "lengths": (job.seq, job.target_seq, sorted(setup.given_lengths)) if depends_on_lengths else None,
            "tokenizer": None if job.image_size else (identity(setup.tokenizer), setup.takes_token_types),
        }
        store = cached_store(key, lambda: encoder(self._records(setup, tally), setup, tally), facts)
        if not len(store):
            raise InputError(self._why_empty(store))
        return store

    def _records(self, setup: Setup, tally: Tally) -> Iterator[Record]:
        activity = f"{'Checking' if setup.job.image_size else 'Tokenizing'} {self.title}"
        unit, context, unreported = -1, None, _GROUP_RECORDS
        for record in self.source.records(setup.job.task):
            # A context's questions stay together, or evaluation would be on text that was trained on.
            unit += not isinstance(record, Question) or record.context != context
            context = record.context if isinstance(record, Question) else None
            unreported += 1 + _characters(record) * _GROUP_RECORDS // _GROUP_CHARACTERS
            if unreported > _GROUP_RECORDS:
                unreported = 0
                setup.progress(activity, *self.source.progress())
            if self.share is None or _is_held_out(unit, self.share) == self.is_evaluation:
                tally.records += 1
                if isinstance(record, (Labelled, Picture)):
                    tally.see_label(record.label, record.where)
                yield record
        done, total = self.source.progress()
        setup.progress(activity, total or done, total or done)

    def _why_empty(self, store: Store) -> str:
        notes = " ".join(store.facts["notes"])
        if store.facts["records"]:
            return f"No example of {self.title} is left. {notes}"
        if self.share and not self.is_evaluation:
            return (
                f"{self.name} is empty, or too small to hold a share out. Give more data, or no --eval-share. {notes}"
            )
        return f"{self.name} is empty: it holds no examples. {notes}".strip()


def grouped(records: Iterable[Any]) -> Iterator[list[Any]]:
    """Enough at a time to keep the tokenizer's threads busy, and few enough to bound its RAM."""
    group, characters = [], 0
    for record in records:
        group.append(record)
        characters += _characters(record)
        if len(group) == _GROUP_RECORDS or characters >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _characters(record: Any) -> int:
    return sum(len(field) for field in record if isinstance(field, str))


def _is_held_out(unit: int, share: float) -> bool:
    """Multiples of the golden ratio spread evenly and have no period, so sorted or alternating labels split fairly."""
    return unit * _GOLDEN_RATIO % 1 < share
