"""Read `--device`, which may list several cards, and the flags that change them."""

from collections.abc import Sequence
from typing import Any

from memfit.api.request import LINK_OPTIONS, given
from memfit.core.catalogue import find_device
from memfit.core.device import Device
from memfit.core.errors import InputError

Devices = str | Device | Sequence[str | Device] | None
Size = str | int | None


def read_devices(
    names: Devices, memory: Size, host_memory: Size, links: dict[str, Any] | None = None, margin: Size = None
) -> list[Device]:
    several = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    listed: list[Any] = list(several) if isinstance(several, Sequence) and several else [several or None]
    if len(listed) > 1 and memory is not None:
        raise InputError("--memory would make these devices alike. Give it with one --device.")
    found = (find_device(name, memory, host_memory, given(links or {}, LINK_OPTIONS), margin) for name in listed)
    return list({device.name: device for device in found}.values())
