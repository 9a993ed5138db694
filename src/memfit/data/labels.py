"""Labels: one spelling for each, and whether they are classes, in an order that no shuffling changes, or scores."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import torch

from memfit.core.errors import InputError, suggest
from memfit.data.columns import Cells, Columns, by_key, is_missing, spell
from memfit.data.records import LabelledText, Notes, RowError, UnusableRowError, excerpt, tally
from memfit.data.store import Example, Store
from memfit.data.tokenizing import Setup, in_groups

_DECIMAL = re.compile(r"[+-]?\d*\.\d+")
_MEMBER = re.compile(r"""'[^']*'|"[^"]*"|\d[\d.]*+""")
_WRITTEN_LIST = re.compile(rf"\s*\[\s*(?:(?:{_MEMBER.pattern})[,\s]*)*+\]\s*")  # As JSON, pandas or numpy writes one.
_NO_LABEL = frozenset({"", "nan", "null", "n/a", "#n/a", "#ref!", "#value!", "#name?", "#div/0!", "<na>", "\\n"})
_VOTERS = 256
_MAX_CLASSES, _MANY_CLASSES, _SHOWN = 50_000, 20, 12
_LABEL_FIELDS = {"problem_type", "num_labels", "id2label"}
_FEW_FRACTIONS, _FEW_WORDS = 0.25, 0.05  # Of the rows. Even scores in steps of a half are fractions more often.
_RARE_CLASS = 0.1  # Of the mean class's rows.
_AS_CLASSES = "--set problem_type=single_label_classification"
_SAY_WHICH = f"Say which the labels are: --set problem_type=regression, or {_AS_CLASSES}"


def read_labelled_text(cells: Cells) -> LabelledText:
    label = read_label(cells)
    pair = cells.text("pair").strip() if "pair" in cells.parts else None
    return LabelledText(cells.where, cells.text("text").strip(), pair, label)


def read_label(cells: Cells) -> str:
    value, column = cells.parts["label"], cells.layout.parts["label"]
    typed = value.strip() if isinstance(value, str) else ""
    if isinstance(value, str) and not cells.is_legacy and _WRITTEN_LIST.fullmatch(value):
        value = [member.strip("'\"") for member in _MEMBER.findall(value)]
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise RowError(f"the label is {excerpt(value)}, but each example has one class. Keep one, as a word or number")
    if isinstance(value, int) and (names := cells.columns.class_names.get(column)):
        if value >= len(names):
            raise RowError(f"the label is {value}, but the data set names only {len(names)} classes")
        if value >= 0:
            return names[value]
        value = None  # The hub's test splits hide their labels as -1.
    value = value.decode(errors="replace") if type(value) is bytes else value
    if is_missing(value):
        raise UnusableRowError("with no label", "Label it or remove it")
    label = spell(value, cells.is_legacy)
    if label.lower() in _NO_LABEL:
        raise UnusableRowError("with no label", f"If {label!r} is a class, give it another name. If not, label the row")
    if label.lower().lstrip("+-") in ("inf", "infinity") and not isinstance(value, str):
        raise RowError("the label is infinite. Give a class or a score")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", label):
        raise RowError(f"the comma in the label {label} may mark thousands or decimals. Drop it, or write a point")
    if _DECIMAL.fullmatch(fraction := label.replace(",", ".")):
        return str(float(fraction)) if cells.is_legacy else fraction  # As classes, 1.1 and 1.10 differ.
    has_zeros = _DECIMAL.fullmatch(typed) and not cells.is_legacy
    return typed if has_zeros and _has_fractions(cells.columns, column) else label


@lru_cache(maxsize=1)
def _has_fractions(columns: Columns, column: str) -> bool:
    """Beside 401.9, 250.0 is not 250.00."""
    return any(_DECIMAL.fullmatch(spell(by_key(row).get(column))) for row in columns.table.rows(Notes()))


def settle_spellings(records: Iterator[Any], notes: Notes, is_legacy: bool) -> Iterator[Any]:
    """Reads `Positive` and `positive.` as `positive`, if that is the commonest spelling in the first rows."""
    first = list(islice(records, _VOTERS))
    spellings = {_folded(label): label for label, _ in reversed(Counter(one.label for one in first).most_common())}
    for record in chain(first, records):
        label = record.label if notes.class_names else spellings.setdefault(_folded(record.label), record.label)
        if label != record.label:
            if len(label) == len(record.label) == 2 and label.lower() not in ("no", "ok") and not is_legacy:
                raise InputError(  # Such as cobalt and carbon monoxide.
                    f"{record.where}: the labels {record.label!r} and {label!r} may be one class or two. Spell them "
                    "alike, or give one a longer name."
                )
            notes.count(f"Read {{}} label(s) spelled {record.label!r} as {label!r}", record.where)
        yield record._replace(label=label)


def _folded(label: str) -> str:
    """Single letters keep their case, as the classes of an alphabet must."""
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def counted(records: Iterable[Any], notes: Notes) -> Iterator[Any]:
    """Scores can all differ. So past the most classes that there may be, only the first of each kind is added."""
    kinds = set()
    for record in records:
        if len(notes.labels) <= _MAX_CLASSES or record.label in notes.labels or _kind(record.label) not in kinds:
            tally(notes.labels, record.label, record.where)
            kinds.add(_kind(record.label))
        yield record


def encode_labelled_texts(records: Iterable[LabelledText], setup: Setup, notes: Notes) -> Iterator[Example]:
    tokenizer, options = setup.tokenizer, {"return_token_type_ids": True, "verbose": False}
    for group in in_groups(counted(records, notes)):
        texts = [
            [setup.clipped(text, setup.seq, tokenizer.truncation_side) for text in (one.text, one.pair) if text]
            for one in group
        ]
        for record, text, (ids, types) in zip(group, texts, _encode_each(tokenizer, texts, options), strict=True):
            if len(ids) > setup.seq:
                notes.truncate("--seq", setup.seq, record.where)
                limit = {"truncation": "longest_first", "max_length": setup.seq}
                ((ids, types),) = _encode_each(tokenizer, [text], options | limit)
            if ids:
                more = {"types": bytes(types)} if setup.takes_token_types else {}
                yield {"input_ids": ids, "label": record.label.encode(), **more}
            else:
                notes.lose_example("have no tokens", record.where)


def _encode_each(tokenizer: Any, texts: list[list[str]], options: dict[str, Any]) -> list[tuple[list[int], list[int]]]:
    if len(set(map(len, texts))) > 1:  # One call takes either texts or pairs.
        return [row for text in texts for row in _encode_each(tokenizer, [text], options)]
    encoded = tokenizer(*map(list, zip(*texts, strict=True)), **options)
    return list(zip(encoded["input_ids"], encoded["token_type_ids"], strict=True))


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    """In the order of the head's outputs. Empty for regression."""
    ids: dict[str, int]
    """By the data's spelling."""

    def tensor(self, labels: list[str]) -> torch.Tensor:
        if not self.names:
            return torch.tensor([float(label) for label in labels], dtype=torch.float32)
        return torch.tensor([self.ids[label] for label in labels])

    def config_fields(self, has_count: bool) -> dict[str, Any]:
        names = self.names or ("score",)
        return ({"num_labels": len(names)} if has_count else {}) | {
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


def labels_for_training(stores: list[Store], setup: Setup) -> Labels:
    """The training split comes first. With --eval-share, a rare label may be in the held-out split alone."""
    overrides, config, ordered = setup.job.set, setup.model.config, stores[0].facts["class_names"]
    if overrides.get("problem_type") == "multi_label_classification":
        raise InputError("memfit reads one label for each example. Leave --set problem_type out.")
    seen = _seen(stores if setup.options.eval_share else stores[:1])
    kinds = Counter(map(_kind, seen))
    if _LABEL_FIELDS & set(overrides):
        are_scores = overrides.get("problem_type", "regression" if config.num_labels == 1 else None) == "regression"
    else:
        if not (config.problem_type == "regression" or ordered or setup.options.legacy_reading):
            _refuse_unclear(seen)
        # A few words among fractions are mistakes, which `_scores` then reports.
        are_scores = bool(kinds["fraction"]) and kinds["word"] < len(seen) / 4
        are_scores |= config.problem_type == "regression" and not kinds["word"]
    if are_scores:
        return _scores(stores)
    if len(seen) > _MAX_CLASSES:
        raise InputError(f"The data has more than {_MAX_CLASSES:,} different labels. Check --label-column.")
    names = tuple(
        ordered or sorted(seen, key=lambda label: (label.casefold() if kinds["word"] else float(label), label))
    )
    own = _own_names(config)
    if "id2label" in overrides or ("num_labels" in overrides and len(names) != len(own)) or _is_same_head(own, names):
        names = own
    if len(names) < 2:
        raise InputError(f"Every example has the label {names[0]!r}, so nothing can be learned. Check --label-column.")
    return _classes(names, stores)


def labels_for_scoring(stores: list[Store], setup: Setup) -> Labels:
    config = setup.model.config
    if config.problem_type == "multi_label_classification":
        raise InputError("The model gives several labels to an example, and memfit scores only one.")
    return _scores(stores) if config.num_labels == 1 else _classes(_own_names(config), stores)


def _kind(label: str) -> str:
    try:
        number = math.nan if "_" in label else float(label)
    except ValueError:
        return "word"
    return "word" if not math.isfinite(number) else "whole" if number.is_integer() else "fraction"


def _seen(stores: list[Store]) -> dict[str, tuple[int, str]]:
    """For each label, its number of rows and the start of a message about the first."""
    seen: dict[str, tuple[int, str]] = {}
    for label, (count, where) in (item for store in stores for item in store.facts["labels"].items()):
        earlier, first = seen.get(label, (0, f"{where}: the label {label!r}"))
        seen[label] = earlier + count, first
    return seen


def _refuse_unclear(seen: dict[str, tuple[int, str]]) -> None:
    """A few odd labels must not decide the task, nor become a class."""
    rows, first = Counter[str](), dict[str, str]()
    for label, (count, place) in seen.items():
        for kind in ("all", _kind(label), *([] if any(map(str.isalpha, label)) else ["letterless"])):
            rows[kind] += count
            first.setdefault(kind, place)
    most, keep = f"{rows['whole']:,} of the {rows['all']:,} labels", f"Correct it, or keep it with {_AS_CLASSES}"
    if 0 < rows["fraction"] < _FEW_FRACTIONS * rows["whole"]:
        raise InputError(f"{first['fraction']} looks like a score, but {most} are whole numbers. {_SAY_WHICH}.")
    if 0 < rows["word"] < _FEW_WORDS * rows["whole"]:
        raise InputError(f"{first['word']} is not a number, but {most} are. {keep}.")
    if 0 < rows["letterless"] < _RARE_CLASS * rows["all"] / len(seen):
        raise InputError(f"{first['letterless']} is rare, and the others are words. {keep}.")
    if rows["whole"] == rows["all"] and len(seen) > max(_MANY_CLASSES, rows["all"] / 2):
        problem = f"is one of {len(seen):,} different numbers in {rows['all']:,} rows, so they may be scores"
        raise InputError(f"{first['whole']} {problem}. {_SAY_WHICH}.")
    spellings: dict[float, str] = {}
    for label in filter(_DECIMAL.fullmatch, seen):  # As scores, 1.1 and 1.10 would be one, and 008.45 would be 8.45.
        if spellings.setdefault(float(label), label) != label or re.match(r"0\d", label):
            raise InputError(f"{seen[label][1]} has zeros that matter in a code, and not in a score. {_SAY_WHICH}.")


def _own_names(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[place]) for place in sorted(config.id2label))


def _is_same_head(own: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """The model was already trained on these classes, so its order stays."""
    if _are_placeholders(own) or len(own) != len(names):
        return False
    are_numbered = names == tuple(map(str, range(len(own)))) and set(map(_kind, own)) == {"word"}
    return are_numbered or sorted(map(str.casefold, own)) == sorted(map(str.casefold, names))


def _are_placeholders(names: tuple[str, ...]) -> bool:
    return all(re.fullmatch(r"LABEL_\d+", name) for name in names)


def _scores(stores: list[Store]) -> Labels:
    for place in (place for label, (_, place) in _seen(stores).items() if _kind(label) == "word"):
        fix = f"Correct it, or make each label a class with {_AS_CLASSES}"
        raise InputError(f"{place} is not a number, and the others are scores. {fix}.")
    return Labels((), {})


def _classes(names: tuple[str, ...], stores: list[Store]) -> Labels:
    """A label is a class's name, in any case, or else its number where the names are not numbers themselves."""
    exact = {name: place for place, name in enumerate(names)}
    loose = {name.casefold(): place for name, place in exact.items()}
    if set(map(_kind, names)) == {"word"}:
        loose |= {str(place): place for place in range(len(names))}
    ids = {}
    for store in stores:
        ordered = (store.facts["class_names"] or ()) if _are_placeholders(names) else ()
        by_order = {name: place for place, name in enumerate(ordered)}
        for label, (_, where) in store.facts["labels"].items():
            place = exact.get(label, loose.get(label.casefold(), by_order.get(label)))
            if place is None or place >= len(names):
                raise InputError(f"{where}: the model has no class for the label {label!r}. {suggest(label, names)}")
            ids[label] = place
    return Labels(names, ids)
