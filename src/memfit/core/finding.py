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
    """What a `wider-margin` adds."""
    overstates: bool = False
    """The figures may be too high rather than too low, so it is running out that proves nothing."""
