"""A Calibration: one device's measured rates, stored where every later forecast for that device finds them."""

import dataclasses
import functools
import math
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.core.device import Device, Speed
from memfit.core.errors import InputError
from memfit.core.storing import cache_folder, read_versioned, write_json

FORMAT = 1


@dataclass(frozen=True)
class Calibration:
    device: str
    torch_version: str
    speed: Speed
    file: str

    def save(self) -> None:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "file"}
        write_json(Path(self.file), {"format": FORMAT, **fields})


def describe(device: Device) -> str:
    """A CPU's rates hold for one processor and one number of threads."""
    if device.backend != "cpu":
        return device.title if device.name == "custom" else device.name
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return f"{_processor()} on {min(int(asked), cores) if asked.isdecimal() else cores} of {os.cpu_count()} cores"


def calibration_file(device: Device) -> Path:
    return cache_folder() / "calibrations" / f"{re.sub(r'[^a-z0-9]+', '-', describe(device).lower()).strip('-')}.json"


def calibrated(device: Device) -> Device:
    """A damaged calibration must not stop a forecast of memory, so the times' basis reports it."""
    file = calibration_file(device)
    if device.speed is None or not os.path.isfile(file):  # noqa: PTH113 (Path's raises on a folder it may not read)
        return device
    try:
        speed = _read_speed(read_versioned(file, "calibration", FORMAT).get("speed"), file)
    except InputError as error:
        basis = f"{device.speed.basis}. The stored calibration was left out: {str(error).rstrip('.')}"
        return dataclasses.replace(device, speed=dataclasses.replace(device.speed, basis=basis))
    sources = {figure: source for figure, source in device.sources.items() if figure != "speed"}
    return dataclasses.replace(device, speed=speed, sources=sources)


def _read_speed(fields: Any, file: Path) -> Speed:
    try:
        speed = Speed(**fields)
        required = speed.launch_seconds, speed.memory_bytes_per_second
        optional = speed.link_bytes_per_second, speed.cached_bytes_per_second, speed.fresh_bytes_per_second
        tables = *speed.work_per_second.values(), *speed.product_bytes_per_second.values()
        if all(0 < rate < math.inf for rate in (*required, *tables, *(each for each in optional if each is not None))):
            return speed
    except (TypeError, AttributeError):
        pass
    raise InputError(f"{file}: speed: it is not a set of rates above zero.")


@functools.cache
def _processor() -> str:
    try:
        named = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1].strip() if named else platform.processor() or platform.machine()
