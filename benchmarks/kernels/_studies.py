"""What the comparisons with published figures share: the libraries' old releases, and the rows of their tables."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from kernel_runs import Row, Study

from benchmarks import ROOT
from benchmarks.running import signed

HEADER = "job | at | published MiB | predicted MiB | error"


def install(releases: dict[str, str]) -> Path | None:
    """The folder of those releases, which is kept for the next run."""
    if not releases:
        return None
    wanted = [f"{name}=={release}" for name, release in releases.items()]
    # Under any other name, memfit would take their files for the script's own.
    folder = ROOT / "out" / "releases" / wanted[0].replace("==", "-") / "site-packages"
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *wanted], check=True
        )
        # Liger 0.2.1 and 0.4.2 have no such file, and Python would then prefer any installed release.
        for package in folder.glob("liger_kernel"):
            (package / "__init__.py").touch()
    return folder


def heading(name: str, study: Study) -> str:
    releases = "".join(f", {package} {release}" for package, release in study.releases.items())
    return f"{name}: {study.figure} memory on {study.gpu}{releases}\n\n{study.source}\n\n{study.note}"


def compared(row: Row, predicted_bytes: Iterable[int], errors: list[float]) -> Iterable[tuple[str, ...]]:
    """It takes one prediction for each of the row's points, and adds to `errors`."""
    job = ", ".join(f"{name} {value}" for name, value in row.options.items() if name != "op")
    for (value, measured), predicted in zip(row.measured_bytes.items(), predicted_bytes, strict=True):
        errors.append(predicted / measured - 1)
        yield job, f"{row.swept} {value}", f"{measured / 2**20:,.1f}", f"{predicted / 2**20:,.1f}", signed(errors[-1])
