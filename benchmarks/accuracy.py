"""Write docs/benchmarks/gpu-runs.md: memfit's predictions beside real GPU runs, other estimators and real snapshots.

python benchmarks/accuracy.py [RUNS_FILE ...]
"""

import argparse
from pathlib import Path

import accuracy_checks
import accuracy_page
from accuracy_edges import edges_section
from accuracy_peers import peers_section
from page_markdown import save
from reference_causes import predict_again
from reference_results import predict, predict_led_log
from reference_runs import ABSENT, RUNS_FILE, load_runs

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks/gpu-runs.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs_files", nargs="*", type=Path, help="more runs, in the form of gpu-runs.json")
    parser.add_argument("--output", type=Path, default=PAGE)
    arguments = parser.parse_args()
    if not RUNS_FILE.exists():
        raise SystemExit(ABSENT)

    runs = load_runs(arguments.runs_files)
    single_gpu = [run for run in runs if not run.parallel]
    results = [predict(run) for run in single_gpu]
    again = list(predict_again(single_gpu))
    sections = (
        accuracy_page.summary(runs, results),
        accuracy_page.every_run(results),
        accuracy_checks.verdicts(results, predict_led_log()),
        edges_section(),
        accuracy_page.beyond_the_flags(runs),
        accuracy_page.causes(results, again),
        peers_section(results),
        accuracy_checks.allocator_snapshots(),
        accuracy_checks.margin(results),
        accuracy_checks.method(runs),
    )
    save(arguments.output, (block for section in sections for block in section))


if __name__ == "__main__":
    main()
