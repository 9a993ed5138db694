"""Decide what the labels mean: classes in an order that does not depend on the rows', or scores to regress on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memfit.core.errors import InputError, suggest
from memfit.core.job import Job
from memfit.data.reading.labels import DECIMAL
from memfit.data.setup import Setup
from memfit.data.store import Store
from memfit.data.tally import MAX_CLASSES, as_number, is_letterless

_SHOWN = 12
_LABEL_FIELDS = {"problem_type", "num_labels", "id2label"}
_FEW_FRACTIONS, _FEW_WORDS = 0.25, 0.05  # Of the rows. Even scores in steps of a half are fractions more often.
_RARE_CLASS = 0.1  # Of the mean class's rows.
_MANY_CLASSES = 20
_SAY_WHICH = "--set problem_type=regression, or --set problem_type=single_label_classification"


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    """In the order of the head's outputs. Empty for regression."""
    ids: dict[str, int]
    """By the data's spelling."""

    def tensor(self, labels: Sequence[str]) -> torch.Tensor:
        if not self.names:
            return torch.tensor([float(label) for label in labels], dtype=torch.float32)
        return torch.tensor([self.ids[label] for label in labels])

    def config_fields(self, job: Job, fields: dict[str, Any]) -> dict[str, Any]:
        names = self.names or ("score",)
        count = {"num_labels": len(names)} if "num_labels" in fields | job.set else {}
        return count | {
            "id2label": {str(place): name for place, name in enumerate(names)},
            "label2id": {name: place for place, name in enumerate(names)},
            "problem_type": "single_label_classification" if self.names else "regression",
        }

    @property
    def note(self) -> str:
        if not self.names:
            return "The labels are scores, so this is regression. --set problem_type changes that."
        more = ", ..." if len(self.names) > _SHOWN else ""
        return f"{len(self.names):,} labels, in this order: {', '.join(self.names[:_SHOWN])}{more}."


def labels_for_training(training: Store, evaluation: Store | None, is_shared: bool, setup: Setup) -> Labels:
    """`is_shared`: both come from one source, so a rare label may be in the held-out part alone."""
    job, config = setup.job, setup.model.config
    stores = [training] if evaluation is None else [training, evaluation]
    teaching = stores if is_shared else [training]
    if job.set.get("problem_type") == "multi_label_classification":
        raise InputError("memfit reads one label for each example. Leave --set problem_type out.")
    seen = {label for store in teaching for label in store.facts["labels"]}
    kinds = sum((Counter(store.facts["label_kinds"]) for store in teaching), Counter[str]())
    is_settled = _LABEL_FIELDS & set(job.set) or config.problem_type == "regression" or training.facts["label_names"]
    if not (is_settled or setup.options.legacy_reading):
        _refuse_unclear(kinds, len(seen), teaching)
        _refuse_codes(teaching)
    if _are_scores(seen, kinds["fraction"] > 0, job, config):
        return _scores(stores)
    if len(seen) > MAX_CLASSES:
        raise InputError(f"The data has more than {MAX_CLASSES:,} different labels. Check --label-column.")
    names, own = _names(seen, training), _own_names(config)
    if "id2label" in job.set or ("num_labels" in job.set and len(names) != len(own)) or _is_same_head(own, names):
        names = own
    if len(names) < 2:
        raise InputError(
            f"Every example has the label {names[0]!r}, so there is nothing to learn. Check --label-column."
        )
    return _classes(names, stores)


def labels_for_scoring(store: Store, config: Any) -> Labels:
    if config.problem_type == "multi_label_classification":
        raise InputError("The model gives several labels to an example, and memfit scores only one.")
    return _scores([store]) if config.num_labels == 1 else _classes(_own_names(config), [store])


def _refuse_unclear(kinds: Counter[str], distinct: int, stores: list[Store]) -> None:
    """A few odd labels must not decide the task, nor become a class."""
    first = {kind: place for store in reversed(stores) for kind, place in store.facts["first_of_kind"].items()}
    rows, whole = kinds.total(), kinds["whole"]
    if 0 < kinds["fraction"] < _FEW_FRACTIONS * whole:
        raise InputError(
            f"{first['fraction']} has a fraction, as a score would, but {whole:,} of the {rows:,} labels are whole "
            f"numbers, as classes are. Correct it, or say which they are: {_SAY_WHICH}."
        )
    if 0 < kinds["word"] < _FEW_WORDS * whole:
        raise InputError(
            f"{first['word']} is not a number, but {whole:,} of the {rows:,} labels are. Correct it, or keep it as a "
            "class with --set problem_type=single_label_classification."
        )
    if 0 < sum(store.facts["letterless_labels"] for store in stores) < _RARE_CLASS * rows / distinct:
        places = [item for store in stores for item in store.facts["labels"].items()]
        label, where = next(item for item in places if is_letterless(item[0]))
        raise InputError(
            f"{where}: the label {label!r} is rare, and the others are words. Correct it, or keep it as a class with "
            "--set problem_type=single_label_classification."
        )
    if whole == rows and distinct > max(_MANY_CLASSES, rows / 2):
        raise InputError(
            f"{first['whole']} is one of {distinct:,} different numbers in {rows:,} rows, so they may be scores "
            f"and not classes. Say which they are: {_SAY_WHICH}."
        )


def _refuse_codes(stores: list[Store]) -> None:
    """As scores, 1.1 and 1.10 would be one, and 008.45 would lose its zeros."""
    spellings: dict[float, str] = {}
    for label, where in (item for store in stores for item in store.facts["labels"].items()):
        if DECIMAL.fullmatch(label) and (spellings.setdefault(float(label), label) != label or re.match(r"0\d", label)):
            raise InputError(
                f"{where}: the zeros of the label {label!r} matter in a code, and not in a score. Say which the labels "
                f"are: {_SAY_WHICH}."
            )


def _are_scores(seen: set[str], has_fraction: bool, job: Job, config: Any) -> bool:
    """A few words among fractions are mistakes, which `_scores` then reports."""
    if _LABEL_FIELDS & set(job.set):
        return job.set.get("problem_type") == "regression" or (config.num_labels == 1 and "problem_type" not in job.set)
    words = sum(as_number(label) is None for label in seen)
    return (has_fraction and words < len(seen) / 4) or (config.problem_type == "regression" and not words)


def _own_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[place]) for place in sorted(config.id2label))


def _names(seen: set[str], store: Store) -> tuple[str, ...]:
    if (ordered := store.facts["label_names"]) is not None:
        return tuple(ordered)
    if all(as_number(label) is not None for label in seen):
        return tuple(sorted(seen, key=lambda label: (float(label), label)))
    return tuple(sorted(seen, key=lambda label: (label.casefold(), label)))


def _is_same_head(own: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """The model was already trained on these classes, so its order stays."""
    if _are_placeholders(own) or len(own) != len(names):
        return False
    are_numbered = names == tuple(map(str, range(len(own)))) and all(as_number(name) is None for name in own)
    return are_numbered or sorted(map(str.casefold, own)) == sorted(map(str.casefold, names))


def _are_placeholders(names: tuple[str, ...]) -> bool:
    return all(re.fullmatch(r"LABEL_\d+", name) for name in names)


def _scores(stores: list[Store]) -> Labels:
    for store in stores:
        if word := store.facts["first_of_kind"].get("word"):
            raise InputError(
                f"{word} is not a number, and the others are scores. Correct it, "
                "or make each label a class with --set problem_type=single_label_classification."
            )
    return Labels((), {})


def _classes(names: tuple[str, ...], stores: list[Store]) -> Labels:
    """A label is a class's name, in any case, or else its number where the names are not numbers themselves."""
    exact = {name: place for place, name in enumerate(names)}
    loose = {name.casefold(): place for name, place in exact.items()}
    if all(as_number(name) is None for name in names):
        loose |= {str(place): place for place in range(len(names))}
    ids = {}
    for store in stores:
        ordered = store.facts["label_names"] or ()
        by_order = {name: place for place, name in enumerate(ordered)} if _are_placeholders(names) else {}
        for label, where in store.facts["labels"].items():
            place = exact.get(label, loose.get(label.casefold(), by_order.get(label)))
            if place is None or place >= len(names):
                raise InputError(f"{where}: the model has no class for the label {label!r}. {suggest(label, names)}")
            ids[label] = place
    return Labels(names, ids)
