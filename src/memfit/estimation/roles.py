"""One forecast from those of the ranks that differ. Nothing here imports torch."""

import dataclasses
from collections.abc import Iterable, Mapping

from memfit.core.forecast import Finding, Forecast, RankLoad
from memfit.estimation.forecast import shortfall, with_findings


def worst_of(forecasts: Mapping[int, Forecast], roles: Mapping[int, str], failures: Mapping[int, str]) -> Forecast:
    """Each is by rank. `roles` says why each but the first was named, and `failures` why one has no forecast."""
    worst = max(forecasts, key=lambda rank: (shortfall(forecasts[rank]), forecasts[rank].peak_allocated_bytes))
    forecast, all_ranks = forecasts[worst], forecasts.values()
    loads = tuple(_load(rank, forecasts[rank], roles.get(rank, "")) for rank in sorted(forecasts))
    # Each rank's figure is for a machine full of ranks like it, and only the first's has the saving of a whole model.
    stages = [each.host_bytes_by_stage for each in all_ranks]
    forecast = dataclasses.replace(
        forecast,
        worst_rank=worst,
        better_alloc_conf=common_alloc_conf(forecast, all_ranks),
        ranks=loads if len(loads) > 1 else (),
        host_bytes_by_stage={name: max(each.get(name, 0) for each in stages) for own in stages for name in own},
        step_seconds=forecast.step_seconds and max(each.step_seconds or 0 for each in all_ranks),
        assumptions=tuple(dict.fromkeys(text for each in all_ranks for text in each.assumptions)),
        warnings=tuple(dict.fromkeys(text for each in all_ranks for text in each.warnings)),
    )
    texts = (
        f"Rank {rank} may need more, since {roles[rank]}, and memfit could not run it. {reason}"
        for rank, reason in failures.items()
    )
    return with_findings(forecast, [Finding("rank-not-run", text, "no-verdict") for text in texts])


def common_alloc_conf(worst: Forecast, forecasts: Iterable[Forecast]) -> str | None:
    """The settings that cure the worst GPU, unless another's fault would outlast them."""
    cures_all = all(each.fits or each.better_alloc_conf == worst.better_alloc_conf for each in forecasts)
    return worst.better_alloc_conf if cures_all else None


def _load(rank: int, forecast: Forecast, role: str) -> RankLoad:
    sizes = forecast.device.memory_bytes, forecast.peak_allocated_bytes, forecast.peak_device_bytes
    return RankLoad(rank, forecast.verdict, *sizes, forecast.step_seconds or 0.0, role)
