"""Data that is ready to train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from memfit.core.job import Job
from memfit.tasks.batches import Batch

Progress = Callable[[str, int, int | None], None]
"""Takes what is being done, how much of it is done, and the total if that is known."""


@dataclass(frozen=True)
class Extent:
    """The worst batch that some examples can make."""

    seq: int | None
    target_seq: int | None
    is_padded: bool


class Examples(Protocol):
    @property
    def extent(self) -> Extent: ...

    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int], seed: int) -> Batch:
        """The model's inputs and labels, on the host.

        Whatever is random in an example depends only on `seed` and its index, never on the rest of the batch or on a
        global generator. So a resumed run, or one with another micro-batch, sees the same data.
        """


@dataclass(frozen=True)
class Corpus:
    job: Job
    """With its task and lengths filled in, and under `set` what the data decides: labels, vocabulary and padding."""
    training: Examples
    evaluation: Examples | None
    preprocessor: Any
    """The tokenizer or image processor, which is saved with the model."""
    fingerprint: str
    """Changes with the training examples, and not with where their file lies or how it was saved."""
    evaluation_fingerprint: str | None
    """The same of the held-out examples."""
    notes: tuple[str, ...]
    """Whatever was inferred, skipped or truncated."""
