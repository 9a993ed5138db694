"""Find a device by name in `devices.toml`, or describe one by its memory."""

import dataclasses
import functools
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from memfit.core.calibration import calibrated
from memfit.core.device import CPU_SPEED, MACHINE_RAM, Device, Links, datasheet_speed
from memfit.core.errors import InputError, suggest
from memfit.core.options import naming_flag
from memfit.core.units import MIB, format_bytes, parse_bytes, parse_margin
from memfit.core.xla import NOT_MODELLED, XLA

# A card known only by its memory is given this one's kernels and context.
_STAND_IN = "a100-80gb"


def devices() -> list[Device]:
    """Every GPU in the catalogue, from the smallest up."""
    return sorted((_card(name) for name in _rows()), key=lambda device: (device.memory_bytes, device.name))


def find_device(
    name: str | Device | None,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    links: Mapping[str, Any] | None = None,
    margin: str | int | None = None,
) -> Device:
    """The device called `name`, with `memory` in place of its own if that is given. `links` are fields of `Links`."""
    if name is None and memory is None:
        raise InputError(
            "Name the GPU with --device (`memfit devices` lists them), or give its size with --memory 24GiB."
        )
    device = name if isinstance(name, Device) else _unnamed_card() if name is None else calibrated(_named(str(name)))
    if memory is not None:
        with naming_flag("memory"):
            device = _with_memory(device, parse_bytes(memory))
    if host_memory is not None:
        with naming_flag("host_memory"):
            if device.backend == "cpu":
                raise InputError("on the CPU, host and device are one memory. Use --memory.")
            device = dataclasses.replace(device, host_memory_bytes=parse_bytes(host_memory))
    if margin is not None:
        with naming_flag("margin"):
            device = dataclasses.replace(device, margin_bytes=parse_margin(margin, device.memory_bytes))
    return _with_links(device, dataclasses.replace(device.links, **links)) if links else device


def _with_links(device: Device, links: Links) -> Device:
    if links.link == "nvlink" and device.nvlink_bytes_per_second is None:
        raise InputError(f"--link: the catalogue has no NVLink for {device.name}. Give a bridge's rate, as 50GB/s.")
    return dataclasses.replace(device, links=links)


def _with_memory(device: Device, memory_bytes: int) -> Device:
    if memory_bytes <= device.context_bytes:
        raise InputError(f"the CUDA context alone takes {format_bytes(device.context_bytes)}, so give more than that.")
    return dataclasses.replace(device, memory_bytes=memory_bytes, sources=device.sources | {"memory": "--memory"})


def _named(name: str) -> Device:
    if _spelling(name) == "cpu":
        sources = {"memory": MACHINE_RAM}
        import psutil  # Not at the top: a script's own environment imports memfit, and may not have it.

        return Device("cpu", "CPU", "cpu", psutil.virtual_memory().total, 0, (0, 0), 0, sources, speed=CPU_SPEED)
    if _spelling(name).startswith((XLA, "tpu")):
        raise InputError(
            f"--device {name}: {NOT_MODELLED}, so it predicts nothing there. "
            "`memfit measure MODEL --device xla` runs real steps, and shows their memory."
        )
    for key, row in _rows().items():
        if _spelling(name) in map(_spelling, (key, row["title"], *row.get("aliases", ()))):
            return _card(key)
    raise InputError(
        f"--device: {name!r} is not in the catalogue. {suggest(name, [*_rows(), 'cpu'])} "
        "`memfit devices` lists them all, and --memory 24GiB describes any other GPU."
    )


def _unnamed_card() -> Device:
    sources = {
        "context": f"estimated: only its memory is known, so this is the figure of {_STAND_IN}",
        "specs": f"estimated: it runs the kernels of {_STAND_IN}; add --device with the nearest GPU to change that",
    }
    return dataclasses.replace(
        _card(_STAND_IN), name="custom", title="Custom GPU", sources=sources, nvlink_bytes_per_second=None
    )


def _spelling(name: str) -> str:
    """`NVIDIA GeForce RTX 4090` and `rtx4090` are both `rtx-4090`."""
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|[\W_]", "", name.lower())


def _card(name: str) -> Device:
    row, speeds = _rows()[name], _rows("speeds.toml")[name]
    major, minor = map(int, row["capability"].split("."))
    return Device(
        name=name,
        title=row["title"],
        backend=row["backend"],
        memory_bytes=row["memory_mib"] * MIB,
        context_bytes=row["context_mib"] * MIB,
        capability=(major, minor),
        multiprocessors=row["multiprocessors"],
        sources=dict(row["sources"]) | {"speed": speeds["source"]},
        speed=datasheet_speed(name, speeds),
        nvlink_bytes_per_second=speeds.get("nvlink_gb_per_second", 0) * 1e9 or None,
    )


@functools.cache
def _rows(file: str = "devices.toml") -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(file).read_text(encoding="utf-8"))
