"""`memfit calibrate`."""

from collections.abc import Iterator

from rich.console import Console

from memfit.api.plan import calibrate
from memfit.cli.command import Command
from memfit.cli.output import answer
from memfit.core.calibration import Calibration
from memfit.reports.view import Block, Notes, Table


def command() -> Command:
    summary = "Measure this machine's speed, in under a minute, to predict step times. Run it while the device is idle."
    parser = Command("calibrate", _run, summary)
    parser.add("--device", "NAME", "cpu, cuda or cuda:N. When absent, a GPU if there is one.")
    parser.add_common("--json")
    return parser


def _run(device: str | None, json: bool) -> int:
    with Console(stderr=True).status("Measuring"):
        calibration = calibrate(device)
    return answer(json, calibration, _view(calibration))


def _view(calibration: Calibration) -> Iterator[Block]:
    speed = calibration.speed
    matmuls = ((name.partition("/")[2], rate) for name, rate in speed.work_per_second.items() if "product/" in name)
    rows = [(f"Matmul, {dtype}", f"{rate / 1e9:,.0f}", "GFLOP/s") for dtype, rate in matmuls]
    rates = {"Memory bandwidth": speed.memory_bytes_per_second, "Copies to the host": speed.link_bytes_per_second}
    rows += [(name, f"{rate / 1e9:,.1f}", "GB/s") for name, rate in rates.items() if rate]
    rows.append(("Overhead of each op", f"{speed.launch_seconds * 1e6:.1f}", "microseconds"))
    yield Table(f"Measured on {calibration.device}", ("", ">", ""), rows)
    use = "To predict for this device on another machine, copy the file to the same folder there."
    yield Notes("Saved", (calibration.file, f"Times will be predicted from {speed.basis}.", use))
