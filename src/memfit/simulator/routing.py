"""The choices that stand in for a router's, and what they make this rank receive under expert parallelism."""

import math
from dataclasses import dataclass

import torch

from memfit.core.routing import Routed
from memfit.core.trace import Trace


@dataclass
class Routing:
    skew: float = 0.0
    """The share of the tokens that choose the first experts, which are rank 0's. The others are spread evenly."""
    _has_chosen: bool = False
    _imbalance: float = 0.0

    def choose(self, tokens: int, k: int, choices: int, first: int = 0) -> torch.Tensor:
        """`k` different choices for each token, flat."""
        self._has_chosen, crowded = True, k * math.ceil(self.skew * tokens)
        places = torch.arange(tokens * k, device="cpu")
        return torch.cat([places[:crowded] % k, places[: len(places) - crowded]]).add_(first).remainder_(choices)

    def note_exchange(self, received: int, sent: int) -> None:
        """The elements of an all-to-all. Every rank sends as many, so `sent` is also the even share."""
        if self._has_chosen and sent:
            self._imbalance = max(self._imbalance, received / sent)

    def routed(self, trace: Trace) -> Routed | None:
        """None unless tokens were routed and exchanged."""
        if not self._imbalance:
            return None
        peaks: dict[str, int] = {}
        level_bytes = 0
        for event in (event for events in trace.steps for event in events):
            allocation = trace.allocations[max(event, ~event)]
            level_bytes += allocation.size_bytes if event >= 0 else -allocation.size_bytes
            if event >= 0:
                place = f"{allocation.site.phase} {allocation.site.module}"
                peaks[place] = max(peaks.get(place, 0), level_bytes)
        return Routed(self._imbalance, peaks)
