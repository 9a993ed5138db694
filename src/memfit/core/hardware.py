"""Describe a real device, and choose the `Device` that stands for it in forecasts. Nothing here imports torch."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from memfit.core.calibration import calibrated
from memfit.core.catalogue import devices, find_device
from memfit.core.device import Backend, Device
from memfit.core.measurement import Hardware
from memfit.core.units import format_bytes

_SAME_MEMORY = 0.15  # ECC and the driver move one model's total by less than this.
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_NAMES = {  # By controller: cgroup v2 names none.
    "": ("memory.max", "memory.current", "{}_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
}


def this_cpu() -> Hardware:
    device = find_device("cpu")
    return Hardware("cpu", device.title, device.memory_bytes, 0, "", device)


def free_ram_bytes() -> int:
    """Of the machine, or of the container or Slurm job if that has less."""
    import psutil  # Not at the top: a script's own environment imports memfit, and may not have it.

    return min([psutil.virtual_memory().available, *_cgroup_room_bytes()])


def _cgroup_room_bytes() -> Iterator[int]:
    """Each limit above this process, less what is charged to it and is not page cache, which can be reclaimed."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        limit, used, cache = _CGROUP_NAMES.get(controllers, (None, "", ""))
        for level in (Path(path), *Path(path).parents) if limit else ():
            folder = Path(f"{_CGROUPS / controllers}{level}")
            with suppress(OSError, ValueError):  # No such level is mounted here, or its limit is "max".
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached_bytes = sum(int(stats.get(cache.format(age), 0)) for age in ("active", "inactive"))
                yield int((folder / str(limit)).read_text()) - int((folder / used).read_text()) + cached_bytes


def stand_in(hardware: Hardware) -> Device:
    """For choosing defaults, never for a forecast. PyTorch's on xpu are CUDA's, and on mps the CPU's."""
    return hardware.modelled_as or find_device("cpu" if hardware.kind == "mps" else None, hardware.memory_bytes)


def card_as_device(
    title: str,
    backend: Backend,
    capability: tuple[int, int],
    multiprocessors: int,
    memory_bytes: int,
    in_use_bytes: int,
) -> Device:
    """The GPU's own figures. Only its context comes from the catalogue, since that grows once training starts."""
    nearest = min(
        (entry for entry in devices() if entry.backend == backend),
        key=lambda entry: (
            not _names_agree(entry, title),
            abs(entry.multiprocessors - multiprocessors),
            abs(entry.memory_bytes - memory_bytes),
        ),
    )
    is_listed = (
        _names_agree(nearest, title)
        and (nearest.capability, nearest.multiprocessors) == (capability, multiprocessors)
        and abs(nearest.memory_bytes / memory_bytes - 1) < _SAME_MEMORY
    )
    if in_use_bytes > nearest.context_bytes:
        context = f"estimated: {format_bytes(in_use_bytes)} was in use before the job, counting any other process"
    elif is_listed:
        context = nearest.sources["context"]
    else:
        context = f"estimated: the GPU is not in the catalogue, so this is the figure of {nearest.name}"
    card = dataclasses.replace(
        nearest,
        name=nearest.name if is_listed else "custom",
        title=title,
        capability=capability,
        multiprocessors=multiprocessors,
        memory_bytes=memory_bytes,
        context_bytes=max(nearest.context_bytes, in_use_bytes),
        sources={"memory": "the GPU itself", "specs": "the GPU itself", "context": context},
    )
    return calibrated(card)


def _names_agree(entry: Device, title: str) -> bool:
    """Drivers add to a name (`NVIDIA A100-SXM4-80GB`), so only the model's number is compared."""
    number = next((word for word in entry.name.split("-") if re.search(r"\d", word)), entry.name)
    return number in re.findall(r"[a-z0-9]+", title.lower())
