"""Which of a folder's files, or of a hub data set's splits, are for training and which are held out."""

import re
from collections.abc import Iterable
from typing import Literal

Split = Literal["train", "evaluation"]
Role = Literal["train", "validation", "test"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def exact_role(name: str) -> Role | None:
    return _ROLES.get(name.lower())


def role_in(name: str) -> Role | None:
    """By a word of the name, as in `wiki.valid.raw`, `train-00000-of-00002.parquet` or `test_sft`."""
    return next((_ROLES[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _ROLES), None)


def spaced(name: str) -> str:
    """With the split of `trainData`, `devset` or `hold_out` as a word of its own."""
    name = re.sub(r"hold.?out|held.?out", "test", re.sub(r"(?=[A-Z][a-z])", " ", name).lower())
    return re.sub(r"(data|set|split|file)s?", r" \1 ", name)


def choose_role(present: Iterable[Role], split: Split) -> Role | None:
    wanted: tuple[Role, ...] = ("train",) if split == "train" else ("validation", "test")
    roles = set(present)
    return next((role for role in wanted if role in roles), None)
