"""Published runs on several GPUs, each repeated by a script. CASE: the start of a run's id."""

import itertools
import statistics
from collections.abc import Iterator

from parallel_runs import EXACT_TOLERANCE, RUNS, STUDIES, Run

from benchmarks.kernels._studies import install
from benchmarks.running import Lines, Options, mib, signed, table, target

_HEADER = "run | GPUs | figure | published MiB | error | verdict"


def run(options: Options) -> Lines:
    chosen = options.some(each for each in RUNS.values() if each.id.startswith(tuple(options.cases) or ""))
    results: dict[str, tuple[dict[str, float], str]] = {}
    for name, runs in itertools.groupby(chosen, key=lambda each: each.study):
        title = "{}: {gpu}\n\n{source}\n\n{note}".format(name, **STUDIES[name])
        yield from table(title, _HEADER, (row for each in runs for row in _rows(each, results)))
    exact = {name for name in results if RUNS[name].is_exact and RUNS[name].options["parallel"] == "deepspeed"}
    if exact:
        worst = max(abs(error) for name in exact for error in results[name][0].values())
        yield target(f"Worst error of {len(exact)} exact ZeRO runs", worst, at_most=EXACT_TOLERANCE)
    if others := [max(map(abs, errors.values())) for name, (errors, _) in results.items() if name not in exact]:
        yield target(f"Median error of {len(others)} other runs", statistics.median(others), at_most=0.03)
    yield target("Said not to fit", sum(verdict == "does-not-fit" for _, verdict in results.values()), at_most=0)


def _rows(run: Run, results: dict[str, tuple[dict[str, float], str]]) -> Iterator[tuple[object, ...]]:
    if not run.obstacle:
        results[run.id] = run.predict(install(STUDIES[run.study].get("releases", {})))
    errors, verdict = results.get(run.id, ({}, run.obstacle))
    for figure, size_bytes in run.measured_bytes.items():
        yield run.id, run.devices, figure, mib(size_bytes), signed(errors[figure]) if errors else "", verdict
