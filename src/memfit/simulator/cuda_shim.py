"""The CUDA shim: it makes the simulated device look like a CUDA card to a user's script.

Only the lowest functions of `torch.cuda` and `torch.accelerator` are replaced, and PyTorch derives the rest.
"""

import functools
import os
import types
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from memfit.allocator.statistics import CountingAllocator
from memfit.core.device import Device
from memfit.core.forecast import Finding
from memfit.core.patches import add, answering, around, is_at_least, replace
from memfit.simulator import cuda_graphs, cuda_tensors, data_parallel, extensions, gpus, internals, storage, streams
from memfit.simulator.call import ANY_ELEMENTWISE, Call
from memfit.simulator.card import LiveCard
from memfit.simulator.compiler import compiling
from memfit.simulator.device import simulate
from memfit.simulator.internals import has_storage
from memfit.simulator.state import Rule, Simulation, current, running
from memfit.simulator.triton import launch
from memfit.simulator.values import filled, tensors_in

_TOOLKIT_VERSIONS = {"cuda": ("cuda", "12.8"), "rocm": ("hip", "7.0.0")}
_CUDNN_VERSION = 91002
_HostGenerator: Any = torch.Generator
_SENSORS = "utilization", "memory_usage", "temperature", "power_draw", "clock_rate"
_CHECKED = "mm.out addmm.out bmm.out cat.out index_select convolution native_layer_norm nll_loss_forward.output"
_GATES = {"LSTM": 4, "GRU": 3}
_FAST_PATH = (
    "torch.nn's attention is simulated without its inference fast path. With a mask, that path can also hold two "
    "copies of one layer's scores, for which the margin has room."
)
_RECURRENT = (
    "Recurrent layers are sized step by step, and no measured run has checked that against cuDNN. The margin has room "
    "for a workspace of every gate and state of the sequence, and for a second copy of the weights."
)
_kept = ExitStack()


@contextmanager
def simulate_cuda(device: Device, cards: int = 1) -> Iterator[Simulation]:
    """Once in a process, before it imports anything that asks for a GPU. It is shown that many `cards`."""
    with simulate(device, "cuda") as simulation:
        simulation.recorder.card, simulation.gpus = LiveCard(device), cards
        simulation.runs_script = simulation.recorder.sites.finds_script_lines = True
        simulation.rules = _checking_devices(simulation.rules)
        _replace_cuda(device, cards)
        for part in (cuda_tensors, launch, extensions, cuda_graphs, data_parallel, compiling):
            part.install()
        _assume_finite()
        _watch_unmodelled_layers()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Whatever the script starts must not reach a real card.
        yield simulation


def keep_shim(device: Device) -> None:
    """For the rest of a worker's life. Each of its jobs then runs under `simulate_job_on_shim`."""
    _kept.enter_context(simulate_cuda(device))


def has_shim() -> bool:
    return bool(running) and internals.backend_name() == "cuda"


@contextmanager
def simulate_job_on_shim(device: Device) -> Iterator[Simulation]:
    """As `simulate`, where the shim is in place. Libraries read the card's memory, so it has one, which never fills."""
    running.append(simulation := Simulation(device, current().rules))
    card = simulation.recorder.card = LiveCard(device)
    card.grows = True
    try:
        yield simulation
    finally:
        compiling.forget()
        running.pop()


class _GeneratorType(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(torch.Generator, metaclass=_GeneratorType):
    """Numbers for the card are drawn on the host."""

    __module__ = "torch"
    _gpu = 0

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == "cpu":
            return _HostGenerator.__new__(_HostGenerator, "cpu")
        generator = _HostGenerator.__new__(cls, "cpu")
        generator._gpu = gpus.current() if (index := torch.device(device).index) is None else index
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._gpu)

    def clone_state(self) -> "Generator":
        """Compiled gradient checkpointing keeps one for each random op that it recomputes."""
        return Generator(self.device)

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, _: torch.Generator) -> "Generator":
        return self


def _replace_cuda(device: Device, cards: int) -> None:
    answers = _device_answers(device) | _memory_answers() | streams.FUNCTIONS
    answers["StreamContext"] = streams.StreamContext
    replace(torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams, **answers)
    replace(torch.accelerator, torch.accelerator.memory, **_accelerator_answers(answers))
    # Autocast asks this of a backend written in Python. The real module has no such name.
    add(torch.cuda, get_amp_supported_dtype=answering([torch.float16, torch.bfloat16]))
    internals.mark_cuda_initialized(gpus.current, gpus.select)
    replace(torch, Generator=Generator, Stream=streams.Stream, Event=streams.Event)
    replace(torch.cuda, default_generators=tuple(Generator(f"cuda:{index}") for index in range(cards)))
    marks = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), answering(0))
    replace(torch.cuda.nvtx, range=lambda *_, **__: nullcontext(), **marks)
    replace(torch.cuda.profiler, start=answering(None), stop=answering(None))
    toolkit, version = _TOOLKIT_VERSIONS.get(device.backend, _TOOLKIT_VERSIONS["cuda"])
    replace(torch.version, **{toolkit: getattr(torch.version, toolkit) or version})  # torchvision checks a real one.
    replace(torch.backends.cuda, is_built=answering(True))
    replace(torch.backends.cudnn, version=answering(_CUDNN_VERSION), is_available=answering(True))
    replace(torch.backends.cudnn, is_acceptable=answering(False))  # Or recurrent layers ask it to pack their weights.

    @around(torch.autograd.profiler.profile, "__init__")
    def profile_the_host(original: Any, *args: Any, **kwargs: Any) -> None:
        kept = {name: value for name, value in kwargs.items() if name not in ("use_device", "use_cuda")}
        original(*args, **kept | {"use_cpu": True})

    for other in (torch.backends.mps, torch.mps, torch.xpu):  # A laptop's own GPU.
        around(other, "is_available")(answering(False))  # torch 2.14 looks for `__wrapped__` on it.


def _device_answers(device: Device) -> dict[str, Any]:
    def set_device(device: Any) -> None:
        gpus.select(device)
        if current().allocations_before_set_device is None:
            current().allocations_before_set_device = len(current().recorder.allocations)

    def read_sensor(*_: Any, **__: Any) -> int:
        current().assume("The GPU's load, clock, temperature and power read as zero.")
        return 0

    return {
        "is_available": answering(True),
        "device_count": lambda: current().device_count(),
        # A seed and an offset, as DTensor expects. Numbers for the card are drawn from the host's generator.
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "set_rng_state": answering(None),
        "current_device": lambda: gpus.current(),
        "can_device_access_peer": lambda device, peer_device: bool(current().device.nvlink_bytes_per_second),
        "set_device": set_device,
        "get_device_properties": lambda device=None: _properties(current().device),
        "get_arch_list": answering(["sm_{}{}".format(*device.capability)]),
        "ipc_collect": answering(None),
        "set_sync_debug_mode": answering(None),
        "get_sync_debug_mode": answering(0),
        **dict.fromkeys(_SENSORS, read_sensor),
    }


def _properties(device: Device) -> types.SimpleNamespace:
    """The catalogue has no clocks or caches. Libraries read them only to estimate speed."""
    return types.SimpleNamespace(
        name=device.title,
        major=device.capability[0],
        minor=device.capability[1],
        total_memory=device.memory_bytes,
        multi_processor_count=device.multiprocessors,
        gcnArchName="gfx{}{}".format(*device.capability) if device.backend == "rocm" else device.title,
        warp_size=64 if device.backend == "rocm" else 32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=device.max_shared_bytes,
        shared_memory_per_multiprocessor=device.max_shared_bytes + 1024 * (device.capability >= (8, 0)),
        uuid=uuid.UUID(int=0),
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board", "pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
        **dict.fromkeys(("clock_rate", "memory_clock_rate", "memory_bus_width", "L2_cache_size"), 1),
    )


def _card() -> LiveCard:
    card = current().recorder.card
    assert card is not None
    return card


def _memory_answers() -> dict[str, Any]:
    def allocator(device: Any) -> CountingAllocator:
        return _card().allocator_of(gpus.index_of(device))

    def free_bytes(device: Any) -> int:
        return _card().free_bytes(gpus.index_of(device))

    def set_fraction(fraction: float, device: Any = None) -> None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        _card().set_memory_fraction(gpus.index_of(device), fraction)

    def no_snapshot(*_: Any, **__: Any) -> list[Any]:
        current().assume("The script asks for a snapshot of the allocator, and gets an empty one.")
        return []

    internals.replace_allocator_calls(lambda text: _card().configure(text), no_snapshot)
    return {
        "memory_stats_as_nested_dict": lambda device=None: allocator(device).statistics(),
        "reset_peak_memory_stats": lambda device=None: allocator(device).reset_peaks(),
        "reset_accumulated_memory_stats": lambda device=None: allocator(device).reset_totals(),
        "mem_get_info": lambda device=None: (free_bytes(device), current().device.memory_bytes),
        "device_memory_used": lambda device=None: current().device.memory_bytes - free_bytes(device),
        "empty_cache": lambda: current().recorder.empty_cache(),
        "set_per_process_memory_fraction": set_fraction,
        "get_per_process_memory_fraction": lambda device=None: allocator(device).settings.per_process_memory_fraction,
        "get_allocator_backend": answering("native"),
        "host_memory_stats_as_nested_dict": answering({}),
    }


def _accelerator_answers(cuda: dict[str, Any]) -> dict[str, Any]:
    same = "current_stream set_stream synchronize empty_cache reset_peak_memory_stats reset_accumulated_memory_stats"
    return {name: cuda[name] for name in same.split()} | {
        "memory_stats": torch.cuda.memory_stats,
        "get_memory_info": cuda["mem_get_info"],
        "set_device_index": cuda["set_device"],
        **({"empty_host_cache": answering(None)} if is_at_least("torch", 2, 12) else {}),
    }


def _checking_devices(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """A real card refuses an op that mixes its tensors with the host's. Left alone, the simulator would run it."""
    checked = {name: functools.partial(_check, rules.get(name)) for name in (ANY_ELEMENTWISE, *_CHECKED.split())}
    return {**rules, **checked}


def _check(rule: Rule | None, call: Call, *args: Any, **kwargs: Any) -> Any:
    if call.signature.name != "copy_" and any(t.is_cpu and t.dim() and t.numel() for t in tensors_in(args)):
        raise gpus.mixed_devices(f"cuda:{gpus.current()}", "cpu")
    return rule and rule(call, *args, **kwargs)


def _assume_finite() -> None:
    """Otherwise `if not torch.isfinite(loss): continue` would skip every step."""
    torch.distributions.Distribution.set_default_validate_args(False)

    @around(torch, "isfinite", "isnan", "isinf")
    @around(torch.Tensor, "isfinite", "isnan", "isinf")
    def test(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = original(*args, **kwargs)
        if has_storage(result) and storage.is_simulated(result) and not storage.is_known(result):
            assumption = f"The values tested at {current().where()} depend on the weights, and are taken as finite."
            is_finite = original.__name__ == "isfinite"
            storage.storage_of(result).content = filled(is_finite, lambda: current().assume(assumption))
        return result


def _watch_unmodelled_layers() -> None:
    """A real card runs these layers on kernels that the simulator does not model, so each widens the margin."""
    replace(torch.backends.mha, get_fastpath_enabled=answering(False))

    @around(torch.nn.MultiheadAttention, "forward")
    def attend(original: Any, layer: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The conditions are among those of its `forward`, and the copies are in native/transformers/attention.cpp."""
        may_be_fast = query.is_cuda and query is key and query.dim() == 3 and layer.batch_first and not layer.training
        masks = (*args[1:2], *args[3:4], kwargs.get("key_padding_mask"), kwargs.get("attn_mask"))
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (query, *layer.parameters()))
        if may_be_fast and not needs_gradient and any(mask is not None for mask in masks):
            scores_bytes = len(query) * layer.num_heads * query.shape[1] ** 2 * query.element_size()
            current().find(Finding("attention-fast-path", _FAST_PATH, "wider-margin", 2 * scores_bytes))
        return original(layer, query, key, *args, **kwargs)

    @around(torch.nn.RNNBase, "check_input")
    def before_recurrence(original: Any, layer: Any, inputs: torch.Tensor, *args: Any) -> None:
        original(layer, inputs, *args)
        if inputs.is_cuda:
            states = inputs.shape[:-1].numel() * layer.hidden_size * layer.num_layers * (1 + layer.bidirectional)
            workspace_bytes = states * (_GATES.get(layer.mode, 1) + 2) * inputs.element_size()
            weights_bytes = sum(weight.nbytes for weight in layer.parameters())
            current().find(Finding("recurrent-workspace", _RECURRENT, "wider-margin", workspace_bytes + weights_bytes))
