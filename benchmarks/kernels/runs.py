"""Published training runs with Liger or torch.compile, each repeated by a script in jobs/. CASE: a study's name."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from kernel_runs import RUNS, Row, Study, printed_bytes, read_bytes
from measured_runs import worst

from benchmarks.kernels._studies import HEADER, compared, heading, install
from benchmarks.running import Lines, Options, table, target

_JOBS = Path(__file__).with_name("jobs")


def run(options: Options) -> Lines:
    errors: list[float] = []
    for name in options.cases or options.some(RUNS):
        study = RUNS[name]
        if study.obstacle:
            yield f"\n## {heading(name, study)} Not repeated. {study.obstacle}"
            continue
        rows = (compared(row, _predict(name, study, row), errors) for row in options.some(study.rows))
        yield from table(heading(name, study), HEADER, itertools.chain.from_iterable(rows))
    yield target(f"Worst error of {len(errors)}", abs(worst(errors)), at_most=0.05)


def _predict(name: str, study: Study, row: Row) -> Iterator[int]:
    job, releases = _JOBS / f"{name}.py", install(study.releases)
    if name == "fms":
        variables = os.environ | {"PYTHONPATH": f"{releases}{os.pathsep}{os.environ['PYTHONPATH']}"}
        command = [sys.executable, "-W", "ignore", job, json.dumps(row.points), study.card]
        yield from read_bytes(subprocess.check_output(command, env=variables, text=True))
    else:
        for point in row.points:
            yield from printed_bytes(study.card, [job, json.dumps(point)], releases)
