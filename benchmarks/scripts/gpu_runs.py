"""Runs that others measured on real GPUs, repeated by a plain PyTorch script. CASE: a run's id."""

from measured_runs import RUNS, Run, worst
from script_runs import has_plain_loop, printed_by_plain_loop

from benchmarks.running import Lines, Options, mib, signed, table, target


def run(options: Options) -> Lines:
    errors = []

    def row(run: Run) -> tuple[str, ...]:
        printed, measured = printed_by_plain_loop(run), run.measured.get("allocated_bytes")
        if printed and measured:
            errors.append(printed / measured - 1)
            return run.id, mib(measured), mib(printed), signed(errors[-1])
        return run.id, "OOM" if run.ran_out_of_memory else "it ran", mib(printed) if printed else "OOM", ""

    runs = [RUNS[name] for name in options.cases] or options.some(filter(has_plain_loop, RUNS.values()))
    yield from table("Peak allocated memory", "run | measured MiB | printed MiB | error", map(row, runs))
    yield target(f"Worst error of {len(errors)}", abs(worst(errors)), at_most=0.01)
