"""Any verb's result as its report: for a page, a notebook or plain text."""

import io
import os
from pathlib import Path
from typing import Any

from rich.console import Console

from memfit.core.diagnosis import Diagnosis
from memfit.core.errors import InputError
from memfit.core.forecast import Forecast
from memfit.core.measurement import Measurement
from memfit.core.plan import Advice, Plan
from memfit.core.run import RunSummary
from memfit.reports import html, terminal
from memfit.reports.estimate import estimate_view
from memfit.reports.explain import explain_view
from memfit.reports.measure import measure_view
from memfit.reports.plan import plan_view, saved_plan_view
from memfit.reports.run import run_view
from memfit.reports.script import script_view
from memfit.reports.sweep import sweep_view
from memfit.reports.view import Report, for_terminal


def report_of(result: Any, plan_file: str | None = None) -> Report | None:
    """None for a list that has been emptied, or filled with other things."""
    items = list(result) if isinstance(result, list) else [result]
    match items:
        case [Forecast(script=None) as forecast]:
            return Report(f"memfit estimate: {forecast.job.model}", estimate_view(forecast))
        case [Forecast(script=script) as forecast] if script:
            return Report(f"memfit estimate: {script.command}", script_view(forecast))
        case [Forecast() as first, *_] if all(isinstance(item, Forecast) for item in items):
            return Report(f"memfit estimate: {first.job.model}", sweep_view(items))
        case [Measurement() as first, *_] if all(isinstance(item, Measurement) for item in items):
            return Report(f"memfit measure: {first.job.model}", measure_view(items))
        case [Advice() as advice] | [Plan(advice=Advice() as advice)]:
            return Report(f"memfit plan: {advice.results[0].job.model}", plan_view(advice, plan_file))
        case [Plan() as plan]:
            return Report(f"memfit plan: {plan.job.model}", saved_plan_view(plan))
        case [Diagnosis() as diagnosis]:
            return Report("memfit explain", explain_view(diagnosis, plan_file))
        case [RunSummary() as run]:
            return Report(f"memfit train: {run.job.model}", run_view(run))
    return None


def save_html(result: Any, file: str | os.PathLike[str]) -> Path:
    if (report := report_of(result)) is None:
        raise InputError("A page shows the results of one sweep, and this list is empty or holds other things.")
    html.save_page(path := html.check_page_file(file), report)
    return path


def notebook_html(result: Any) -> str | None:
    report = report_of(result)
    return html.fragment(report) if report else None


def plain_text(result: Any) -> str:
    if (report := report_of(result)) is None:
        return repr(result)
    file = io.StringIO()
    console = Console(file=file, width=terminal.MAX_WIDTH, color_system=None, force_jupyter=False, highlight=False)
    terminal.show(for_terminal(report.sections), console)
    return file.getvalue().rstrip()
