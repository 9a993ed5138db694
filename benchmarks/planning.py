"""Measure the planner against its targets, and write docs/benchmarks/planning.md. Linux only; about an hour.

python benchmarks/planning.py                          every part, then the page
python benchmarks/planning.py --keep DIR PART [PART]   some parts, kept in DIR; the page once the grid is there
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # Before torch is imported. Steps are timed on one core.
os.environ["KINETO_LOG_LEVEL"] = "6"

import planning_parts
import transformers
from page_markdown import Blocks, prose, save, table
from planning_grid import BUDGET_SHARES, FAMILIES

import memfit
from memfit.core.units import format_bytes
from memfit.reports.flags import spell_options

PAGE = Path(__file__).parents[1] / "docs/benchmarks/planning.md"
LONGEST = {"rtx-4090": (100_000, 78_475), "h100-80gb": (500_000, 342_733)}
"""The target, and what Unsloth publishes."""
PARTS = [*FAMILIES, "candidates", "times", "search", *LONGEST]
_SINGLE_FIGURES = ("candidates", "loss"), ("search", "simulations")
_NOT_RUN = "not measured"

Rows = list[dict[str, Any]]


def measure(part: str, folder: Path) -> Rows:
    if part in LONGEST:
        return list(planning_parts.long_context([part]))
    if part == "search":
        return list(planning_parts.search_time())
    if part == "times":
        return list(planning_parts.times_beside_calibration(folder))
    _calibrate_once()
    return list(planning_parts.every_candidate(folder) if part == "candidates" else planning_parts.grid(folder, [part]))


@functools.cache
def _calibrate_once() -> None:
    memfit.calibrate("cpu")


def page(results: dict[str, Rows]) -> Blocks:
    grid = [row for family in FAMILIES for row in results[family]]
    yield "# Planning benchmarks"
    yield prose(f"""
        `benchmarks/planning.py` writes this page. It ran on one CPU core with torch {version("torch")} and transformers
        {version("transformers")}. Nothing here was measured on a GPU.
    """)
    yield table("what | reached | target", _summary(grid, results))
    yield from _grid(grid)
    yield from _candidates(results["candidates"]) if "candidates" in results else ()
    yield from _large(results)


def _summary(grid: Rows, results: dict[str, Rows]) -> list[tuple[str, str, str]]:
    cells = [cell for row in grid for cell in row["cells"]]
    shares = [max(cell["peak_bytes"]) / cell["budget_bytes"] for cell in cells if cell["plan"]]
    speedups = [cell["speedup"] for cell in cells if cell["speedup"]]
    errors = [abs(predicted / real - 1) for row in grid for predicted, real in row["times"]]
    beside = [abs(row["predicted"] / row["real"] - 1) for row in results.get("times", ())]
    over = f"{sum(share > 1 for share in shares)} of {len(shares)}; the fullest takes {max(shares):.1%}"
    slowest = f"{min(speedups):.2f}; {sum(each < 0.97 for each in speedups)} of {len(speedups)} are below 0.97"
    losses, simulations = ([row[key] for row in results.get(part, ())] for part, key in _SINGLE_FIGURES)
    return [
        ("Plans over their budget, measured", over, "none"),
        (
            "Speed over the usual remedy's, measured: geometric mean",
            f"{statistics.geometric_mean(speedups):.2f}",
            "1.2",
        ),
        ("The same, at its lowest", slowest, "0.97"),
        ("Time lost to the fastest of all candidates", f"{max(losses):.1%}" if losses else _NOT_RUN, "5%"),
        (
            f"Median error of {len(errors)} step times, minutes after calibration",
            f"{statistics.median(errors):.1%}",
            "10%",
        ),
        ("The same, in turns with the calibration", f"{statistics.median(beside):.1%}" if beside else _NOT_RUN, "10%"),
        ("Planning Llama-3.1-8B, in single simulations", f"{max(simulations):.1f}" if simulations else _NOT_RUN, "20"),
        *(
            (f"Longest context on {name}, predicted", f"{results[name][0]['seq']:,}", f"{LONGEST[name][0]:,}")
            for name in LONGEST
        ),
    ]


def _grid(grid: Rows) -> Blocks:
    def shown(cell: dict[str, Any]) -> str:
        return f"{cell['speedup']:.2f}" if cell["speedup"] else "plan only" if cell["plan"] else "nothing fits"

    state_share = max(row["cells"][0]["state_share"] for row in grid)
    yield "## Against the usual remedy"
    yield prose(f"""
        The jobs are small models of width 128, in fp32, with each family's own dropout: `benchmarks/planning_grid.py`.
        Weights, gradients and optimizer state are up to {state_share:.0%} of the plain step's peak, and each budget
        is a share of that peak. The usual remedy is the micro-batch, with or without checkpointing of every block,
        that fits and measures fastest. It gets the whole budget, while a plan keeps its margin. Where no such remedy
        fits, the cell says "plan only" and is not in the mean.
    """)
    yield prose("""
        A plan gains most on one long row, where the remedy must checkpoint every block. On many short rows,
        accumulation costs a CPU almost nothing, so what a plan gains there comes mostly from lean dropout, in the
        families that have dropout. Where two recipes are predicted within a few percent, the plan can be the slower.
    """)
    yield prose("""
        A job's recipes are timed at once, on one core, by processor time, so that drift in the machine's speed hits
        all alike. Two copies of one recipe differ by about 2%. Each plan's peak is read from the CPU's allocator twice:
        under `memfit train`, and in a plain loop after `memfit.apply`.
    """)
    yield prose("""
        The machine is a shared one, whose speed swings by up to half within a minute. So the predicted times are
        checked in two ways. Each plan runs alone, up to 20 minutes after `memfit calibrate`, which counts those swings.
        And each job's plan for 70% takes turns with the calibration's own measurements, which leaves the model's error.
    """)
    header = " | ".join(["job, rows x length", *(f"{share:.0%} >" for share in BUDGET_SHARES), "the plan at the last"])
    last = [next((cell["plan"] for cell in row["cells"][::-1] if cell["plan"]), "") for row in grid]
    yield table(
        header, [(row["case"], *map(shown, row["cells"]), f"`{plan}`") for row, plan in zip(grid, last, strict=True)]
    )


def _candidates(rows: Rows) -> Blocks:
    yield "## Against every candidate"
    yield prose("""
        On models of two layers, every combination of micro-batch, attention, loss, chunk size, tiling and
        checkpointing that fits with the margin is really run, with lean dropout where the model has dropout. The four
        fastest then run again beside the plan. A budget that nothing fits has no row.
    """)
    cells = [(r["case"], f"{r['share']:.0%}", r["candidates"], f"{r['loss']:.1%}", f"`{r['plan']}`") for r in rows]
    yield table("job | budget > | candidates > | time lost > | plan", cells)


def _large(results: dict[str, Rows]) -> Blocks:
    yield "## Llama-3.1-8B"
    yield prose("""
        A whole `memfit.plan`, with its runners-up and trade-offs, against one simulation of the same job at batch 1
        with no savers. Both are measured in processor time, after imports.
    """)
    rows = [
        (r["device"], f"`{spell_options(r['job'])}`", f"{r['seconds']:.0f} s", f"{r['simulations']:.1f}")
        for r in results.get("search", ())
    ]
    yield table("device | job | time > | simulations >", rows)
    yield prose(f"""
        The longest context is predicted for `--margin 5% --maximize seq
        {spell_options(planning_parts.LONG_CONTEXT)}`. Unsloth's figures are the ones that it publishes for its own
        kernels, on real cards. Under the default margin the H100's plan is `tight`, since no run has checked the
        workspace of cuDNN's attention.
    """)
    rows = [
        (
            name,
            f"{r['seq']:,}",
            f"{LONGEST[name][1]:,}",
            *(format_bytes(r[f"peak_{place}_bytes"]) for place in ("device", "host")),
            f"`{r['plan']}`",
        )
        for name in LONGEST
        for r in results[name]
    ]
    yield table("device | tokens > | Unsloth > | card > | host > | plan", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--keep", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for family in FAMILIES:  # Once, and not in every forked process.
        _ = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[family]]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MEMFIT_CACHE"] = str(Path(scratch, "cache"))
        kept = arguments.keep or Path(scratch)
        kept.mkdir(exist_ok=True)
        for part in arguments.parts or [each for each in PARTS if not (kept / f"{each}.json").exists()]:
            (kept / f"{part}.json").write_text(json.dumps(measure(part, Path(scratch, part))))
        results = {file.stem: json.loads(file.read_text()) for file in kept.glob("*.json")}
    if results.keys() >= {*FAMILIES, *LONGEST}:
        save(PAGE, page(results))


if __name__ == "__main__":
    main()
