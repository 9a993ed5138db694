"""Count what happens to the records of one pass, so that nothing is dropped or cut in silence."""

import math
from collections import Counter
from typing import Any

from memfit.data.reading.notes import unusable

MAX_CLASSES = 50_000


class Tally:
    def __init__(self, refuses_unusable: bool) -> None:
        self.records = 0
        self._refuses_unusable = refuses_unusable
        self._cuts: dict[str, str] = {}
        self._events: dict[str, tuple[int, str]] = {}
        self._labels: dict[str, str] = {}
        self._first_places: dict[str, str] = {}
        self._label_kinds: Counter[str] = Counter()
        self._letterless_labels = 0

    def count(self, what: str, where: str) -> None:
        """`what` ends the sentence "3 of 10 examples ..."."""
        times, first = self._events.get(what, (0, where))
        self._events[what] = (times + 1, first)

    def lose(self, what: str, where: str, advice: str = "Mend or remove it") -> None:
        """For an example that cannot be used. `what` goes on from "examples that"."""
        if self._refuses_unusable:
            raise unusable(where, f"this is among the examples that {what}. {advice}")
        self.count(f"{what}, and are skipped", where)

    def cut(self, flag: str, length: int, where: str) -> None:
        self.count(f"are truncated to {flag} {length:,}", where)
        self._cuts.setdefault(flag, where)

    def see_label(self, label: str, where: str) -> None:
        if len(self._labels) <= MAX_CLASSES:  # Scores can all differ.
            self._labels.setdefault(label, where)
        number = as_number(label)
        kind = "word" if number is None else "whole" if number.is_integer() else "fraction"
        self._label_kinds[kind] += 1
        self._letterless_labels += is_letterless(label)
        self._first_places.setdefault(kind, f"{where}: the label {label!r}")

    def facts(self, name: str) -> dict[str, Any]:
        notes = [
            f"{name}: {times:,} of {self.records:,} examples {what} (first: {first})."
            for what, (times, first) in self._events.items()
        ]
        labels: dict[str, Any] = {"labels": self._labels, "label_kinds": self._label_kinds}
        labels |= {"first_of_kind": self._first_places, "letterless_labels": self._letterless_labels}
        return {"records": self.records, "notes": notes, "cuts": self._cuts, **labels}


def is_letterless(label: str) -> bool:
    return not any(map(str.isalpha, label))


def as_number(label: str) -> float | None:
    try:
        return float(label) if math.isfinite(float(label)) and "_" not in label else None
    except ValueError:
        return None
