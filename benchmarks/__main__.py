"""Run memfit's benchmarks. Each prints its tables and targets, and saves them as Markdown.

A benchmark is a file SUBJECT/NAME.py whose `run(options)` yields lines. Timings need an idle machine.
`python -m benchmarks gpu --help` describes the check on a real GPU.
"""

import argparse
import ast
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

from benchmarks import ROOT
from benchmarks.running import Options

# These need downloads or root, take very long, or replace the docs' images. They run only when they are named.
_ON_REQUEST = {
    ("compile", "cpu_peaks"),
    ("compile", "depth"),
    ("estimation", "peers"),
    ("kernels", "ops"),
    ("kernels", "runs"),
    ("kernels", "unsloth"),
    ("parallel", "hosts"),
    ("parallel", "mesh_architectures"),
    ("parallel", "published"),
    ("pipeline", "staleness"),
    ("reports", "images"),
    ("savers", "precision"),
    ("training", "learning"),
}
_FILES = {
    (file.parent.name, file.stem): file
    for file in sorted(Path(__file__).parent.glob("*/[!_]*.py"))
    if file.parent.name != "gpu"
}


def main(words: list[str]) -> int:
    if words[:1] == ["gpu"]:
        from benchmarks.gpu import check

        return check.main(words[1:])
    parser = _parser()
    arguments = parser.parse_args(words)
    subject, name = arguments.subject, arguments.name
    if (subject, name) in _FILES:
        _run(subject, name, Options(arguments.quick, arguments.cases), arguments.out)
        return 0
    chosen = [key for key in _FILES if subject in ("all", key[0]) and key not in _ON_REQUEST]
    if name or not chosen:
        known = ", ".join(each for its_subject, each in _FILES if its_subject == subject)
        parser.error(f"name one of the benchmarks of {subject}: {known}" if known else "`all` takes no name")
    # A process each, since the simulated device cannot be unregistered, and a heap remembers earlier work.
    command = [sys.executable, "-m", "benchmarks", "--out", str(arguments.out), *["--quick"] * arguments.quick]
    failed = [" ".join(key) for key in chosen if subprocess.run([*command, *key], check=False).returncode]
    if failed:
        print(f"Failed: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


def _run(subject: str, name: str, options: Options, out: Path) -> None:
    warnings.simplefilter("ignore")
    out.mkdir(parents=True, exist_ok=True)
    file = out / f"{subject}-{name}{'-quick' * options.quick}.md"
    with tempfile.TemporaryDirectory() as cache, file.open("w", encoding="utf-8") as saved:
        # Before torch is imported. With a cache of its own, a benchmark neither reads nor replaces a calibration.
        os.environ |= {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6", "TRANSFORMERS_VERBOSITY": "error"}
        os.environ |= {"USE_HUB_KERNELS": "0", "MEMFIT_CACHE": cache}
        if (subject, name) not in _ON_REQUEST:
            os.environ["HF_HUB_OFFLINE"] = "1"
        releases = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
        heading = f"# {subject} {name}\n\n{os.cpu_count()} {platform.machine()} cores, {releases}."
        heading += " A quick run: its figures mean nothing." * options.quick
        for lines in ([heading], importlib.import_module(f"benchmarks.{subject}.{name}").run(options)):
            for line in lines:
                print(line, flush=True)
                print(line, file=saved, flush=True)
    print(f"\nSaved in {file}\n")


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(
        f"  {' '.join(key) + '*' * (key in _ON_REQUEST):26}{_summary(file)}" for key, file in _FILES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"benchmarks (those with a * run only when they are named):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subjects = ["all", *dict.fromkeys(subject for subject, _ in _FILES)]
    parser.add_argument("subject", choices=subjects, metavar="SUBJECT", help=", ".join([*subjects, "gpu"]))
    parser.add_argument("name", nargs="?", metavar="NAME", help="one benchmark (default: all of the subject's)")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="for the benchmarks that say so below")
    parser.add_argument("--quick", action="store_true", help="the smallest form, which only shows that it runs")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "benchmarks", help="default: out/benchmarks")
    return parser


def _summary(file: Path) -> str:
    """Read without importing, which would load torch."""
    return ast.get_docstring(ast.parse(file.read_text(encoding="utf-8"))).partition("\n")[0]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
