"""Predict the reference runs, and set each prediction beside what the run measured.

python benchmarks/reference_results.py [RUNS_FILE ...]
"""

import statistics
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from reference_runs import ABSENT, DATA, RUNS_FILE, Run, load_runs, options

import memfit
from memfit.core.forecast import Forecast
from memfit.core.units import MIB

LED_LOG_ALLOCATED_BYTES = 14_957_223_608  # oom-logs/led-large-trainer.txt: 13.93 GiB.


@dataclass(frozen=True)
class Comparison:
    measured_bytes: int
    predicted_bytes: int

    @property
    def error(self) -> float:
        """Below zero, the prediction is too low: the unsafe side."""
        return self.predicted_bytes / self.measured_bytes - 1


@dataclass(frozen=True)
class Result:
    run: Run
    forecast: Forecast

    @property
    def figures(self) -> dict[str, Comparison]:
        """Each figure that the run reports. The whole device's counts only where there is no reserved one."""
        forecast, measured = self.forecast, self.run.measured
        predicted = {
            "allocated": forecast.peak_allocated_bytes,
            "forward_allocated": max(
                phase.peak_allocated_bytes for phase in forecast.phases if phase.phase == "forward"
            ),
            "reserved": forecast.peak_reserved_bytes,
            "device": forecast.peak_device_bytes,
        }
        if "reserved_bytes" in measured:
            del predicted["device"]
        return {
            name: Comparison(measured[f"{name}_bytes"], size_bytes)
            for name, size_bytes in predicted.items()
            if f"{name}_bytes" in measured
        }

    @property
    def worst_error(self) -> float:
        return worst(comparison.error for comparison in self.figures.values())

    @property
    def verdict_is_wrong(self) -> bool:
        return self.forecast.is_worth_trying == self.run.ran_out_of_memory

    @property
    def is_scored(self) -> bool:
        """Only these can show memfit's own error: in the others, it is mixed with a version's or a habit's."""
        return self.run.tier == "current" and self.run.is_expressible


def predict(run: Run) -> Result:
    return Result(run, memfit.estimate(run.config_folder, run.card, **options(run)))


def predict_led_log() -> Forecast:
    folder = DATA / "configs" / "allenai--led-large-16384"
    return memfit.estimate(folder, "p100", batch=2, grad_accum=4, seq=6144, global_tokens=1, precision="amp-fp16")


def errors(results: Iterable[Result], figure: str) -> list[float]:
    return [result.figures[figure].error for result in results if figure in result.figures]


def median(errors: Iterable[float]) -> float:
    """Of the sizes, whatever their signs."""
    return statistics.median(map(abs, errors))


def worst(errors: Iterable[float]) -> float:
    return max(errors, key=abs, default=0.0)


def main() -> None:
    if not RUNS_FILE.exists():
        raise SystemExit(ABSENT)
    for run in load_runs(map(Path, sys.argv[1:])):
        if not run.parallel:
            result = predict(run)
            figures = [
                f"{name} {figure.measured_bytes / MIB:,.0f} MiB {figure.error:+.2%}"
                for name, figure in result.figures.items()
            ]
            verdict = result.forecast.verdict + (" (wrong)" if result.verdict_is_wrong else "")
            print(run.id, verdict, *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main()
