"""`memfit explain`."""

from pathlib import Path
from typing import Any

from memfit.api.explain import explain
from memfit.cli.command import Command
from memfit.cli.output import DONE, Outlet, complain, exit_status
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.core.options import naming_flag
from memfit.core.plan import Advice, Goal, Plan, check_replaceable
from memfit.core.storing import check_writable


def command() -> Command:
    summary = "Find the cause of an out-of-memory (OOM) error from a log or a snapshot, and with --model, a fix."
    parser = Command("explain", _run, summary)
    parser.describe("Example", "memfit explain train.log --model allenai/led-large-16384")
    parser.describe(
        "Job and recipe flags describe the run that failed. memfit searches for the settings that they and the log "
        "leave open, and does not use the flags' defaults for those."
    )
    parser.add("file", "FILE", "A log, a notebook or a PyTorch memory snapshot. - is standard input.")
    parser.add("--encoding", "NAME", "The log's text encoding, such as utf-16 or cp1252. When absent, UTF-8.")
    parser.add("--model", "MODEL", "Reproduce the failure with this Hub id, folder or preset, and find fixes.")
    parser.add("--device", "NAME", "A GPU from `memfit devices`. When absent, inferred from the capacity in the log.")
    parser.add("-o --output", "FILE", "Save the first fix there, as a plan.")
    parser.add("--compare", "FILE", "A second snapshot, to show beside the first.")
    parser.add(
        "--device-index", "N", "Which of a snapshot's devices. When absent, the one that ran out, or the busiest."
    )
    parser.add_common("--memory", "--json", "--html")
    parser.add_fields(Job, Recipe)
    return parser


def _run(file: str, output: str | None, json: bool, html: str | None, **options: Any) -> int:
    if output is not None:
        with naming_flag("output"):
            if options["model"] is None:
                raise InputError("it saves a fix, and finding one needs the model. Add --model MODEL.")
            check_replaceable(check_writable(output))
    outlet = Outlet.checked(json, html, file, options["compare"], output)
    diagnosis = explain(Path(file), **options)
    if output and any(fix.is_worth_trying for fix in diagnosis.results):
        Plan.of(Advice(Goal(), diagnosis.results)).save(output)
    elif output:
        complain(f"No fix fits, so {output} was not written.")
    outlet.send(diagnosis, output)
    return exit_status(diagnosis.results) if diagnosis.results or output else DONE
