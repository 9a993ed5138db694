"""Turn any result into its report, and render that as a page, for a notebook, as plain text or as JSON."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from memfit.core.diagnosis import Diagnosis
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.measurement import Measurement
from memfit.core.plan import Advice, Plan
from memfit.core.run import RunSummary
from memfit.reports import html
from memfit.reports.estimate import estimate_view
from memfit.reports.explain import explain_view
from memfit.reports.measure import measure_view
from memfit.reports.plan import plan_view, saved_plan_view
from memfit.reports.run import run_view
from memfit.reports.script import script_view
from memfit.reports.sweep import sweep_view
from memfit.reports.view import Report

JSON_FORMAT = 1
"""Keys may be added within a format, and are never removed or changed."""
_ONLY_FOR_PAGES = "live_tensors", "sketches", "losses", "routed"
_SUMMARY = "batch seq verdict fits peak_allocated_bytes peak_reserved_bytes peak_device_bytes assumptions"
_LEADING_KEYS: dict[type, list[str]] = {
    Forecast: [*_SUMMARY.split(), "headroom_bytes", "step_seconds"],
    Measurement: [*_SUMMARY.split(), "error", "world_size"],
}


def report_of(result: Any, plan_file: str | None = None) -> Report | None:
    """None for a list that has been emptied, or filled with other things."""
    items = list(result) if isinstance(result, list) else [result]
    match items:
        case [Forecast(script=None) as forecast]:
            title, sections = f"estimate: {forecast.job.model}", estimate_view(forecast)
        case [Forecast(script=script) as forecast] if script:
            title, sections = f"estimate: {script.command}", script_view(forecast, script)
        case [Forecast() as first, *_] if all(isinstance(item, Forecast) for item in items):
            title, sections = f"estimate: {first.job.model}", sweep_view(items)
        case [Measurement() as first, *_] if all(isinstance(item, Measurement) for item in items):
            title, sections = f"measure: {first.job.model}", measure_view(items)
        case [Advice() as advice] | [Plan(advice=Advice() as advice)]:
            title, sections = f"plan: {advice.results[0].job.model}", plan_view(advice, plan_file)
        case [Plan() as plan]:
            title, sections = f"plan: {plan.job.model}", saved_plan_view(plan)
        case [Diagnosis() as diagnosis]:
            title, sections = "explain", explain_view(diagnosis, plan_file)
        case [RunSummary() as run]:
            title, sections = f"train: {run.job.model}", run_view(run)
        case _:
            return None
    return Report(f"memfit {title}", list(sections))


def save_html(result: Any, file: str | os.PathLike[str]) -> Path:
    if (report := report_of(result)) is None:
        raise InputError("A page shows the results of one sweep, and this list is empty or holds other things.")
    html.save_page(path := html.check_page_file(file), report)
    return path


def notebook_html(result: Any) -> str | None:
    report = report_of(result)
    return html.fragment(report) if report else None


def plain_text(result: Any) -> str:
    from memfit.reports.terminal import as_text  # Not at the top: a script's own environment may lack rich.

    report = report_of(result)
    return as_text(report.sections) if report else repr(result)


def json_text(result: Any) -> str:
    """`result` is a dataclass, a dict, or a list, which goes under `results`."""
    fields = _plain({"results": result} if isinstance(result, list) else result)
    return json.dumps({"format": JSON_FORMAT, **fields}, indent=2, default=str)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        own = (field.name for field in dataclasses.fields(value) if field.name not in _ONLY_FOR_PAGES)
        fields = {name: _plain(getattr(value, name)) for name in (*_LEADING_KEYS.get(type(value), ()), *own)}
        # A script's job would be mostly defaults that it never used.
        return fields | {"job": None, "recipe": None} if isinstance(value, Forecast) and value.script else fields
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
