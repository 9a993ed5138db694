"""Liger's and Cut Cross-Entropy's published figures for single ops, on the releases of their day. CASE: an op."""

import itertools
import json

from kernel_runs import EXACT_TOLERANCE, OP_JOB, OPS, printed_bytes
from measured_runs import worst

from benchmarks.kernels._studies import HEADER, compared, heading, install
from benchmarks.running import Lines, Options, table, target
from memfit.core.catalogue import find_device

_AMPLE_MEMORY = "256GiB"  # A prediction that is far too high then gives a figure, and not an OOM.


def run(options: Options) -> Lines:
    exact: list[float] = []
    for name in options.cases or options.some(OPS):
        study = OPS[name]
        releases, points = install(study.releases), [point for row in study.rows for point in row.points]
        card = find_device(study.card, _AMPLE_MEMORY)
        printed = iter(printed_bytes(card, [OP_JOB, json.dumps(points), releases], releases))
        errors = exact if study.is_exact else []
        rows = (compared(row, itertools.islice(printed, len(row.points)), errors) for row in study.rows)
        yield from table(heading(name, study), HEADER, itertools.chain.from_iterable(rows))
    if exact:
        yield target(f"Worst error of {len(exact)} exact points", abs(worst(exact)), at_most=EXACT_TOLERANCE)
