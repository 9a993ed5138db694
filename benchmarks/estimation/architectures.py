"""Each transformers architecture's prediction beside its real CPU peak. CASE: a model type.

A run of all of them also rewrites the list of unconfirmed architectures, from which reports warn.
"""

import gc
import json
import textwrap
from dataclasses import dataclass

from measuring import cpu_peak_bytes
from small_configs import small_case

from benchmarks import ROOT
from benchmarks.running import Lines, Options, isolated, table, target
from memfit.core.catalogue import find_device
from memfit.estimation.estimator import forecast_job
from memfit.tasks.base.task import model_types

_TOLERANCE = 0.01
_UNVERIFIED = ROOT / "src" / "memfit" / "models" / "unverified.toml"


@dataclass(frozen=True)
class _Outcome:
    model_type: str
    measured_bytes: int | None = None
    error: float | None = None
    problem: str = ""

    @property
    def doubt(self) -> str | None:
        if self.error is None:
            return f"its small config could not be {'predicted' if self.measured_bytes else 'trained'} on the CPU"
        if abs(self.error) <= _TOLERANCE:
            return None
        side = "above" if self.error > 0 else "below"
        return f"its prediction for a small config was {abs(self.error):.1%} {side} the real CPU peak"


def run(options: Options) -> Lines:
    gc.freeze()
    outcomes = []

    def row(model_type: str) -> tuple[object, ...]:
        outcomes.append(outcome := _compare(model_type))
        result = textwrap.shorten(outcome.problem, 130) if outcome.error is None else f"{outcome.error:+.3%}"
        return model_type, outcome.measured_bytes or "does not train", result

    chosen = options.cases or (["llama"] if options.quick else model_types())
    yield from table("Architectures", "model type | measured bytes | error", map(row, chosen))
    trained = [outcome for outcome in outcomes if outcome.measured_bytes]
    close = sum(outcome.error is not None and abs(outcome.error) <= 0.001 for outcome in trained)
    yield f"\n{len(trained)} of {len(outcomes)} train on the CPU, and {close} of those are within 0.1%."
    errors = [abs(outcome.error) for outcome in trained if outcome.error is not None]
    yield target("Worst error, which the CPU's margin must cover", max(errors, default=0), at_most=0.02)
    if not options.cases and not options.quick:
        lines = ["# The architectures that `python -m benchmarks estimation architectures` does not confirm, and why."]
        lines += [f"{json.dumps(each.model_type)} = {json.dumps(each.doubt)}" for each in outcomes if each.doubt]
        _UNVERIFIED.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _compare(model_type: str) -> _Outcome:
    """The real run comes first and alone, so that a failure of ours cannot pass for a model that does not train."""
    if isinstance(measured := isolated(_measure, model_type), str):
        return _Outcome(model_type, problem=measured)
    if isinstance(predicted := isolated(_predict, model_type), str):
        return _Outcome(model_type, measured, problem=predicted)
    return _Outcome(model_type, measured, predicted / measured - 1)


def _measure(model_type: str) -> int:
    case = small_case(model_type)
    return cpu_peak_bytes(case.source, case.job, case.recipe)


def _predict(model_type: str) -> int:
    case = small_case(model_type)
    return forecast_job(case.source, case.job, case.recipe, find_device("cpu")).peak_allocated_bytes
