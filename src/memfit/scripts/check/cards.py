"""The device that a check is for, and what is on it already."""

import dataclasses
import gc
from collections.abc import Sequence

import torch

from memfit.core.catalogue import find_device
from memfit.core.device import Backend, Device
from memfit.core.errors import InputError
from memfit.core.hardware import card_as_device, free_ram_bytes
from memfit.scripts.check.subject import Subject
from memfit.scripts.check.tensors import Block
from memfit.simulator import state

Size = str | int | None


def choose_device(
    home: torch.device, device: str | Device | None, memory: Size, host_memory: Size, margin: Size = None
) -> Device:
    """The one that is named, or else the one that the trainer will use."""
    if device is None and home.type == "cuda":
        device = state.current().device if state.running else _real_card(home)
        host_memory = host_memory or device.host_memory_bytes or (None if state.running else free_ram_bytes())
    elif device is None and memory is None:
        if home.type != "cpu":
            raise InputError(
                f"The trainer runs on {home.type}, which memfit cannot simulate. Name the card that you will train "
                'on, as in device="t4". `memfit devices` lists them.'
            )
        device = "cpu"
    try:
        return find_device(device, memory, host_memory, margin=margin)
    except InputError as error:
        text = str(error).replace("--memory 24GiB", 'memory="24GiB"')
        for name in ("device", "host_memory", "memory", "margin"):
            text = text.replace(f"--{name.replace('_', '-')}", f"{name}=")
        raise InputError(text) from None


def other_tensors_bytes(subject: Subject, blocks: Sequence[Block]) -> int:
    """What this process keeps on its card besides the trainer: in a notebook, often an earlier model."""
    if subject.home.type != "cuda":
        return 0
    gc.collect()
    held_bytes = torch.cuda.memory_stats(subject.home).get("requested_bytes.all.current", 0)
    sources = [block.source for block in blocks if block.source.is_cuda]
    gradients = (each.grad for each in sources if each.is_leaf and each.grad is not None)  # Training clears them.
    own_bytes = sum(block.size_bytes for block in blocks if block.source.is_cuda)
    return max(held_bytes - own_bytes - sum(each.nbytes for each in gradients if not each.is_sparse), 0)


def with_free_ram(device: Device, blocks: Sequence[Block]) -> Device:
    """On the CPU, the run has what is free now and what its own weights hold."""
    free_bytes = free_ram_bytes() + sum(block.size_bytes for block in blocks if block.on_card)
    sources = device.sources | {"memory": "this machine's free RAM"}
    return dataclasses.replace(device, memory_bytes=min(free_bytes, device.memory_bytes), sources=sources)


def _real_card(home: torch.device) -> Device:
    """These calls launch no kernel and allocate nothing. The trainer has made the context already."""
    card = torch.cuda.get_device_properties(home)
    free_bytes, total_bytes = torch.cuda.mem_get_info(home)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(home)
    backend: Backend = "rocm" if torch.version.hip else "cuda"
    capability = card.major, card.minor
    return card_as_device(card.name, backend, capability, card.multi_processor_count, card.total_memory, outside_bytes)
