"""Check a trainer: choose the device, train a copy as a script would, and word the result for a trainer."""

import functools
import gc
import os
import pickle
import re
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from memfit.core.catalogue import find_device
from memfit.core.device import Backend, Device
from memfit.core.errors import DoesNotFitError, InputError, MemfitError
from memfit.core.forecast import Finding, Forecast
from memfit.core.hardware import card_as_device, free_ram_bytes
from memfit.core.patches import add
from memfit.core.units import MIB, format_bytes
from memfit.reports.script import script_headline, script_warnings
from memfit.scripts.check.copying import Block, Subject, pack
from memfit.scripts.command import Command, Order
from memfit.scripts.launch import run_script
from memfit.scripts.watching.source import recompile
from memfit.simulator import state
from memfit.simulator.device import label
from memfit.simulator.recorder import is_users_own

Size = str | int | None
Target = tuple[str | Device | None, Size, Size, Size]
"""The `device`, `memory`, `host_memory` and `margin` that the user gave."""

_SETTINGS_FILE, _COPY_FILE = "settings", "copy"
_START = f"from {__name__} import train_copy; train_copy()"
_START_FRAME = '  File "<string>", line 1, in <module>\n'
_TRACEBACK = "Traceback (most recent call last):"
_ATTENTION_KERNELS = "flash", "mem_efficient", "cudnn", "math"
_DEVICE_VARIABLES = "ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE", "LOCAL_RANK", "RANK", "WORLD_SIZE"
_ON_THE_CPU = 'The trainer runs on the CPU, so this forecast is for the CPU. For a GPU, name it, as in device="t4".'
_MOVED = "The trainer was made for the CPU. Its models, and every other tensor outside its data, are put on the GPU."
_KINDS_SHOWN = 5
_ADVICE_ON_FLAGS = re.compile(r"\s*(--steps|--alloc-conf|--debug) [^.]*\.")
_REMEDIES = {  # By a finding's code, in place of advice on flags that `check` does not have.
    **dict.fromkeys(
        (
            "code-not-reached",
            "evaluation-not-reached",
            "failed-after-cut",
            "longest-batch-not-reached",
            "peak-still-rising",
            "size-changes-later",
        ),
        "Running all of it would settle it: memfit estimate --device D --steps all -- python train.py",
    ),
    **dict.fromkeys(
        ("data-not-searched", "data-partly-searched", "data-streamed", "lengths-vary"),
        "Padding or truncating to a fixed length would settle it.",
    ),
}


def check(subject: Subject, target: Target) -> Forecast:
    device, memory, *_ = target
    card = choose_device(subject.home, *target)
    if card.backend == "cpu" and device is None:
        subject = replace(subject, warnings=(_ON_THE_CPU, *subject.warnings))
    forecast = simulate(subject, card, has_own_size=memory is not None)
    headline, found = script_headline(forecast, names_stop=False), {finding.text for finding in forecast.findings}
    lines = headline.text, *headline.details, *script_warnings(forecast)
    summary = "\n  ".join(line if line in found else _reword(line) for line in lines)
    if not forecast.is_worth_trying:
        kinds = sorted(forecast.bytes_by_kind.items(), key=lambda item: -item[1])[:_KINDS_SHOWN]
        shares = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(size)}" for kind, size in kinds if size)
        raise DoesNotFitError(f"{summary}\n  At the peak: {shares}. This error's `forecast` has the rest.", forecast)
    print(f"memfit: {summary}", file=sys.stderr)
    return forecast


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
                f"The trainer runs on {home.type}, which memfit cannot simulate. Name the GPU that you will train "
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


def _real_card(home: torch.device) -> Device:
    """These calls launch no kernel and allocate nothing. The trainer has made the context already."""
    card = torch.cuda.get_device_properties(home)
    free_bytes, total_bytes = torch.cuda.mem_get_info(home)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(home)
    backend: Backend = "rocm" if torch.version.hip else "cuda"
    capability = card.major, card.minor
    return card_as_device(card.name, backend, capability, card.multi_processor_count, card.total_memory, outside_bytes)


def own_callbacks(callbacks: Sequence[Any]) -> list[Any]:
    """The frameworks' own only log, save and stop, and a copy of memfit's, or of a subclass, would check again."""
    return [
        each
        for each in callbacks
        if not type(each).__module__.startswith(("transformers.", "lightning.", "pytorch_lightning."))
        if not any(cls.__module__.startswith("memfit.") for cls in type(each).__mro__)
    ]


def simulate(subject: Subject, card: Device, has_own_size: bool) -> Forecast:
    """If it fails with the user's callbacks and metrics, it runs without them, and has no verdict."""
    try:
        with tempfile.TemporaryDirectory(prefix="memfit-", ignore_cleanup_errors=True) as folder:
            forecast = _run_quietly(_prepare(subject, card, Path(folder), has_own_size), Path(folder, "log"))
    except MemfitError as error:
        if subject.without_extras is None:
            raise
        text = (
            f"The trainer could be simulated only without {', '.join(subject.extras)}, so any memory used there is not "
            f"counted. {error} Checking before those are added would settle it, if they do not use the GPU."
        )
        findings = (Finding("callbacks-not-run", text, "no-verdict"),)
        bare = replace(subject.without_extras, findings=findings, warnings=subject.warnings, plan=subject.plan)
        return simulate(bare, card, has_own_size)
    warnings = (*subject.warnings, *map(_reword, forecast.warnings))
    return replace(forecast, warnings=warnings, findings=tuple(map(_reword_finding, forecast.findings)))


@dataclass(frozen=True)
class _Settings:
    """What holds for the whole of the caller's process. Its environment variables are inherited."""

    path: list[str]
    arguments: list[str]
    default_dtype: torch.dtype
    attention_kernels: dict[str, bool]
    memory_fraction: float
    other_tensors_bytes: int
    loaded_bytes: int
    """The weights that would have passed through the host's RAM on their way to the GPU."""
    findings: tuple[Finding, ...]
    caller: tuple[str, int, str]
    """The file, line and function of the user's that asked for the check."""


def _prepare(subject: Subject, card: Device, folder: Path, has_own_size: bool) -> Order:
    blocks, home = pack(subject, folder / _COPY_FILE), subject.home
    other_bytes = _other_tensors_bytes(home, blocks)
    moved_bytes = sum(each.size_bytes for each in blocks if each.on_card and each.source.is_cpu)
    if card.backend == "cpu":
        card, moved_bytes = card if has_own_size else _with_free_ram(card, blocks), 0
    caller = next((each for each in reversed(traceback.extract_stack()) if is_users_own(each.filename)), None)
    settings = _Settings(
        [os.fspath(each) for each in sys.path],
        sys.argv,
        torch.get_default_dtype(),
        {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS},
        torch.cuda.get_per_process_memory_fraction(home) if home.type == "cuda" else 1.0,
        other_bytes,
        moved_bytes,
        subject.findings,
        (caller.filename, caller.lineno or 1, caller.name) if caller else ("<trainer>", 1, "train"),
    )
    (folder / _SETTINGS_FILE).write_bytes(pickle.dumps(settings))
    assumptions = [*subject.assumptions, *[_MOVED] * bool(moved_bytes)]
    if other_bytes >= MIB:
        assumptions.append(f"The {format_bytes(other_bytes)} of other tensors that this process has on the GPU stay.")
    command = Command(f"memfit.check({subject.name})", "code", _START, (str(folder),))
    grows = not subject.seeks_batch_size
    order = Order(command, card, grows=grows, plan=subject.plan, temporary_folders=(str(folder),))
    return order.assuming(*assumptions)


def _other_tensors_bytes(home: torch.device, blocks: Sequence[Block]) -> int:
    """What this process keeps on its GPU besides the trainer: in a notebook, often an earlier model."""
    if home.type != "cuda":
        return 0
    gc.collect()
    held_bytes = torch.cuda.memory_stats(home).get("requested_bytes.all.current", 0)
    sources = [block.source for block in blocks if block.source.is_cuda]
    gradients = (each.grad for each in sources if each.is_leaf and each.grad is not None)  # Training clears them.
    own_bytes = sum(block.size_bytes for block in blocks if block.source.is_cuda)
    return max(held_bytes - own_bytes - sum(each.nbytes for each in gradients if not each.is_sparse), 0)


def _with_free_ram(device: Device, blocks: Sequence[Block]) -> Device:
    """On the CPU, the run has what is free now and what its own weights hold."""
    free_bytes = free_ram_bytes() + sum(block.size_bytes for block in blocks if block.on_card)
    sources = device.sources | {"memory": "this machine's free RAM"}
    return replace(device, memory_bytes=min(free_bytes, device.memory_bytes), sources=sources)


def _run_quietly(order: Order, log: Path) -> Forecast:
    """The copy's output is captured, so an error gets its traceback as a note."""
    try:
        with log.open("wb") as output:
            return run_script(order, output, output)
    except MemfitError as error:
        reply = type(error)(_reword(str(error)))
        _, start, trace = log.read_text(errors="replace").partition(_TRACEBACK)
        if start:
            reply.add_note(f"In the simulator's process:\n{start}{trace.replace(_START_FRAME, '').rstrip()}")
        elif notes := getattr(error, "__notes__", None):
            reply.add_note("\n".join(notes))
        raise reply from None


def _reword(text: str) -> str:
    """For someone who gave a trainer, and no script or flags."""
    return _of_trainer(_ADVICE_ON_FLAGS.sub("", text))


def _reword_finding(finding: Finding) -> Finding:
    """Its last sentence says what would settle it."""
    if finding.effect != "no-verdict":
        return finding
    remedy = _REMEDIES.get(finding.code)
    text = f"{finding.text.rpartition('. ')[0]}. {remedy}" if remedy else finding.text
    return replace(finding, text=_of_trainer(text))


def _of_trainer(text: str) -> str:
    return re.sub(r"\b([Tt]he) script\b", r"\1 trainer", text)


# What follows runs in the simulator's process, as the script.


def train_copy() -> None:
    folder = Path(sys.argv[1])
    settings: _Settings = pickle.loads((folder / _SETTINGS_FILE).read_bytes())
    sys.path[:], sys.argv = settings.path, settings.arguments
    for name in _DEVICE_VARIABLES:
        os.environ.pop(name, None)
    for finding in settings.findings:
        state.current().find(finding)
    torch.set_default_dtype(settings.default_dtype)
    for name, is_enabled in settings.attention_kernels.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
    if settings.memory_fraction < 1:
        torch.cuda.set_per_process_memory_fraction(settings.memory_fraction)
    file, line, function = settings.caller
    # Whatever no line of the user's makes is then put down to the one that asked, as to `train()` in a script.
    code = compile("train()", file, "eval").replace(co_firstlineno=line, co_name=function)
    eval(code, {"train": functools.partial(_load_and_train, settings, folder)})


def _load_and_train(settings: _Settings, folder: Path) -> None:
    if settings.loaded_bytes:
        state.current().host.unmaterialised_like(torch.empty(settings.loaded_bytes, dtype=torch.uint8, device="meta"))
    other_tensors = torch.empty(settings.other_tensors_bytes, dtype=torch.uint8, device="cuda")
    label(other_tensors, "weights", "(other tensors of this process)")
    with (folder / _COPY_FILE).open("rb") as file:
        patches, train = pickle.load(file)[1:]
    for owner, name, function in patches:
        add(owner, **{name: function})
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    recompile(each for each in functions if is_users_own(each.__code__.co_filename))
    _register_models()
    train(str(folder / "output"))


def _register_models() -> None:
    if models := sys.modules.get("transformers.modeling_utils"):
        for model in (each for each in gc.get_objects() if issubclass(type(each), models.PreTrainedModel)):
            # Its constructor does this. Without it, hidden states and router logits come back empty.
            registry = models._CAN_RECORD_REGISTRY
            registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs
            model.set_use_kernels(False)  # As `from_pretrained` does in a script, where the report notes it.
