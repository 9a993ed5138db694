"""A Finding: something that the trace does not show, and what it does to the verdict."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["none", "wider-margin", "no-verdict"]


@dataclass(frozen=True)
class Finding:
    code: str
    """Stable, for programs. docs/verdicts.md lists them."""
    text: str
    """One with no verdict ends by saying what would settle it."""
    effect: Effect = "none"
    margin_bytes: int = 0
    """What a `wider-margin` adds. Left at zero, it becomes 5% of the card."""
    overstates: bool = False
    """The figures may be too high rather than too low, so it is running out that proves nothing."""


QUANTIZED_LOADING = Finding(
    "quantized-loading",
    "Quantizing leaves this much in the cache, and real runs have made less use of it than predicted.",
    "wider-margin",
)
"""Its margin comes from the replay."""
