"""What uneven routing does to a job under expert parallelism.

An imbalance is the ratio of the tokens that the busiest rank receives, in every layer, to its even share.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routed:
    """What one simulation met."""

    imbalance: float
    peak_bytes_by_place: dict[str, int]
    """The most that was allocated in each phase of each module."""


@dataclass(frozen=True)
class Imbalance:
    most: float
    """When every token chooses the same experts: the expert-parallel degree, or less if a rank has fewer than top-k."""
    fits_up_to: float | None
    """Beyond it the job cuts into its margin. None if it fits at any imbalance."""
    runs_out_from: float | None
    """From here on it may OOM. None if it does not even at the most."""
