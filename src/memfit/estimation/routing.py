"""How unevenly the experts may be loaded before a job under expert parallelism stops fitting.

The job is simulated once more, with every token sent to the first rank's experts. At each place in the step, memory is
linear in the tokens received, so the two runs give it for every imbalance between them. Nothing here imports torch.
"""

import dataclasses
import math
from collections.abc import Callable

from memfit.core.errors import MemfitError
from memfit.core.forecast import Finding, Forecast
from memfit.core.routing import Imbalance, Routed
from memfit.estimation.forecast import with_findings

USUAL_IMBALANCE = 1.5
"""The margin has room for it. It is a judgement: routers are trained towards 1, and do not reach it."""
_CODE = "expert-imbalance"


def with_imbalance(balanced: Forecast, forecast_skewed: Callable[[], Forecast]) -> Forecast:
    """`forecast_skewed` simulates the same job with a skew of 1. It is called only under expert parallelism."""
    even, forecast = balanced.routed, dataclasses.replace(balanced, routed=None)
    if even is None or forecast.out_of_memory or _is_cut_short(forecast):
        return forecast
    try:
        worst = forecast_skewed()
    except MemfitError as error:
        return _without_worst(forecast, str(error))
    if worst.routed is None or _is_cut_short(worst):
        return _without_worst(forecast, "It ended early. A longer --timeout may settle it.")
    most, lines = max(worst.routed.imbalance, 1.0), _growth_lines(forecast, even, worst, worst.routed)

    def limit(spare_bytes: int) -> float:
        skews = ((spare_bytes - start) / slope for start, slope in lines if slope > 0)
        return math.floor(100 * (1 + max(min([*skews, 1]), 0) * (most - 1))) / 100

    fits_anyhow = not (worst.out_of_memory or worst.allocator_retries) and worst.headroom_bytes >= worst.margin_bytes
    imbalance = Imbalance(
        round(most, 2),
        None if fits_anyhow else limit(forecast.headroom_bytes - forecast.margin_bytes),
        limit(forecast.headroom_bytes) if worst.out_of_memory else None,
    )
    usual = min(USUAL_IMBALANCE, most)
    usual_skew = (usual - 1) / (most - 1) if most > 1 else 0
    growth_bytes = 0 if fits_anyhow else math.ceil(max(start + usual_skew * slope for start, slope in lines))
    return _with_room(dataclasses.replace(forecast, imbalance=imbalance), usual, growth_bytes)


def _growth_lines(balanced: Forecast, even: Routed, worst: Forecast, skewed: Routed) -> list[tuple[int, int]]:
    """For each place, its reserved memory above the balanced peak at a skew of 0, and what a skew of 1 adds to that."""
    before, after = even.peak_bytes_by_place, skewed.peak_bytes_by_place
    peak_bytes = max(before.values())
    more_cache_bytes = worst.peak_reserved_bytes - max(after.values()) - (balanced.peak_reserved_bytes - peak_bytes)
    ends = [(before.get(place, peak_bytes), after.get(place, peak_bytes)) for place in before | after]
    return [(start - peak_bytes, end - start + max(more_cache_bytes, 0)) for start, end in ends]


def _with_room(forecast: Forecast, usual: float, growth_bytes: int) -> Forecast:
    if growth_bytes <= 0:
        return forecast
    text = f"Experts are never loaded evenly. The margin has room for a rank to receive {usual:.3g} times its share."
    if forecast.device.margin_bytes is None:
        forecast = dataclasses.replace(forecast, margin_bytes=forecast.margin_bytes + growth_bytes)
    is_tight = forecast.headroom_bytes < forecast.margin_bytes
    widened = with_findings(forecast, [Finding(_CODE, text, "wider-margin", growth_bytes)])
    return with_findings(widened, (), at_best="tight") if is_tight else widened


def _is_cut_short(forecast: Forecast) -> bool:
    return forecast.script is not None and forecast.script.ending in ("timeout", "interrupted", "out-of-memory")


def _without_worst(forecast: Forecast, reason: str) -> Forecast:
    text = f"The figures are for evenly loaded experts, and a simulation of uneven loads gave none. {reason}"
    return with_findings(forecast, [Finding(f"{_CODE}-unknown", text, "no-verdict")])
