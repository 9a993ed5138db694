"""Read the lists of batches, lengths and kinds of attention that `estimate` and `measure` take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from memfit.api.request import Model, Request
from memfit.core.errors import InputError
from memfit.core.job import SWEPT_OPTIONS
from memfit.core.limits import MAX_SIZES, check_at_most
from memfit.core.options import split_list
from memfit.core.plan import Plan
from memfit.core.units import KIB


@dataclass(frozen=True)
class Sweep:
    requests: tuple[Request, ...]
    """One for each kind of attention and length, with all the batches."""
    is_list: bool
    any_padding: bool
    """Batches may come with padding or without, so the worse of the two counts."""

    @classmethod
    def read(cls, model: Model | Plan | None, options: dict[str, Any]) -> "Sweep":
        attention, seq, batch = (options.get(name) for name in SWEPT_OPTIONS)
        _check_commas(seq)
        attentions, lengths, batches = (split_list(value) or [value] for value in (attention, seq, batch))
        check_at_most("The number of jobs in the sweep", len(attentions) * len(lengths) * len(batches), MAX_SIZES)
        choices = ({"attention": kind, "seq": length} for kind, length in product(attentions, lengths))
        requests = tuple(Request.read(model, options | choice) for choice in choices)
        is_list = any(isinstance(value, (list, tuple, range)) for value in (attention, seq))
        any_padding = options.get("padding") is None or options.get("data") is not None
        return cls(requests, is_list or len(requests) > 1 or requests[0].is_sweep, any_padding)

    @property
    def size(self) -> int:
        return sum(len(request.recipes) for request in self.requests)

    def labels(self) -> Iterator[str]:
        """What tells each job from the others, in order: `windowed-seq4096-batch8`."""
        jobs = [(each.attention, request.job.seq, each.batch) for request in self.requests for each in request.recipes]
        varies = [len(set(values)) > 1 for values in zip(*jobs, strict=True)]
        for attention, seq, batch in jobs:
            words = str(attention), f"seq{seq}", f"batch{batch}"
            yield "-".join(word for word, is_telling in zip(words, varies, strict=True) if is_telling)


def _check_commas(seq: Any) -> None:
    """`16,384` is one length to most people, and `256,512` is two."""
    for left, right in pairwise(seq.split(",") if isinstance(seq, str) else ()):
        if re.fullmatch(r"\s*[0-9]{1,3},[0-9]{3}\s*", f"{left},{right}"):
            are_sizes = int(left).bit_count() == int(right).bit_count() == 1
            if right[0] == "0" or int(left) < 8 or (int(left + right) % KIB == 0 and not are_sizes):
                raise InputError(f"--seq: commas separate lengths, so {seq!r} is unclear. Write 16384, not 16,384.")
