"""`memfit calibrate`."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console

from memfit.api.plan import calibrate
from memfit.cli import output
from memfit.cli.flags import JsonFlag, text_flag
from memfit.reports import json_output
from memfit.reports.plan import calibration_view

DeviceFlag: Any = text_flag("NAME", "cpu, cuda or cuda:N. When absent, a GPU if any.")


@dataclass(frozen=True)
class Calibrate:
    """Measure this machine's speed, in under a minute, for predictions of time. Run it while the device is idle."""

    device: DeviceFlag = None
    json: JsonFlag = False

    def run(self) -> int:
        with Console(stderr=True).status("Measuring"):
            calibration = calibrate(self.device)
        if self.json:
            print(json_output.dump_fields(calibration))
        else:
            output.show(calibration_view(calibration))
        return output.DONE
