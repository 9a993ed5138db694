"""What is to be checked, in terms that every framework shares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from memfit.core.errors import InputError
from memfit.core.forecast import Finding
from memfit.core.plan import Plan
from memfit.scripts.callbacks import Check


@dataclass(frozen=True)
class Subject:
    name: str
    train: Callable[[str], None]
    """It is copied, with all that it refers to, and the copy is called with a scratch folder for its output."""
    home: torch.device
    """Where the real run computes."""
    data: Sequence[Any] = ()
    """Tensors that only these hold stay on the host."""
    placed: Sequence[torch.nn.Module] = ()
    """Models that the framework has already moved to `home`."""
    edits: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    """By `id`, the attributes that an object's copy gets in place of its own."""
    stand_ins: Mapping[type, Callable[[], Any]] = field(default_factory=dict)
    """What makes the copy of any instance of a class."""
    seeks_batch_size: bool = False
    """It counts on out-of-memory errors."""
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    plan: Plan | None = None
    """The copy trains under it."""
    extras: tuple[str, ...] = ()
    """The names of the user's callbacks and metrics."""
    without_extras: "Subject | None" = None


def refuse_several_cards(what: str, remedy: str) -> NoReturn:
    raise InputError(f"The trainer uses {what}, and memfit checks one card. {remedy}")


def own_callbacks(callbacks: Sequence[Any]) -> list[Any]:
    """The frameworks' own only log, save and stop, and a copy of the check would start another."""
    known = "memfit.", "transformers.", "lightning.", "pytorch_lightning."
    return [each for each in callbacks if not (type(each).__module__.startswith(known) or isinstance(each, Check))]
