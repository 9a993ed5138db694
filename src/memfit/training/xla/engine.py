"""The engine for XLA. Ops are only recorded, and a value that is read, or a new shape, costs a compilation."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
import torch_xla
from torch_xla import runtime
from torch_xla.core import xla_model
from torch_xla.debug import metrics
from torch_xla.utils.checkpoint import checkpoint

from memfit.core.errors import MemfitError, summarise
from memfit.core.measurement import Hardware
from memfit.core.xla import XLA, XlaMetrics
from memfit.models.parts import has_adapters
from memfit.savers.internals import CHECKPOINT_FUNCTION
from memfit.tasks.base.batches import Batch, Extent
from memfit.training.engine import Engine
from memfit.training.meters import Meter, Reading
from memfit.training.xla.shapes import fixed_shape, forward, tracing
from memfit.training.xla.step import XlaStep

_LATE_STEPS_TO_WARN = 2  # One may be an epoch's short last batch, in a model that cannot have it filled.
_HOST_OP = "aten::"
_NANOSECONDS = 1e9


class XlaEngine(Engine):
    step_class = XlaStep
    phases = *Engine.phases, "execution"
    slow_steps = 3
    steps_to_measure = slow_steps + _LATE_STEPS_TO_WARN
    metrics: XlaMetrics

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.waits_to_time = False
        self.metrics = XlaMetrics()
        self._late_steps = 0

    def place(self, model: torch.nn.Module) -> None:
        """`Module.to` makes new parameters on XLA, which unties those that were one."""
        places = list(model.named_parameters(remove_duplicate=False))
        first_names = {weight: name for name, weight in reversed(places)}
        model.to(self.device)
        for name, weight in places:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first_names[weight]))
        use_barriers(model)

    def send(self, model: Any, batch: Batch, rows: int, extent: Extent) -> Batch:
        return super().send(model, fixed_shape(model, batch, rows, extent), rows, extent)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch_xla.manual_seed(seed)

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]), xla_model.fork_rng():
            yield

    @contextmanager
    def counting(self, step: int, warn: Callable[[str], None]) -> Iterator[None]:
        before = read_counters()
        yield
        self.metrics = with_step(self.metrics, step, before, read_counters())
        if self.metrics.last_compiling_step == step and self.metrics.steps > self.slow_steps:
            self._late_steps += 1
            if self._late_steps == _LATE_STEPS_TO_WARN:
                warn(_recompiling(self.metrics))

    def end_phase(self) -> None:
        """The step itself waits for its graph. The other phases are the host's."""

    def memory_bytes(self) -> int:
        return read_memory(self.device).peak_bytes

    def predict(self, model: Any, inputs: Batch, rows: int, wants_logits: bool) -> Any:
        output = forward(model, inputs)
        loss, logits = output.loss, {name: output[name] for name in output if wants_logits and name.endswith("logits")}
        del output  # Or the graph would have to produce all of it.
        torch_xla.sync()
        return SimpleNamespace(loss=loss.cpu(), **{name: tensor.cpu()[:rows] for name, tensor in logits.items()})

    def for_generation(self, model: Any) -> tuple[Any, torch.device]:
        """A copy on the host, since each new token would need a new graph."""
        copies: dict[int, Any] = {id(buffer): buffer.cpu() for buffer in model.buffers()}
        copies |= {id(weight): torch.nn.Parameter(weight.detach().cpu(), False) for weight in model.parameters()}
        return copy.deepcopy(model, copies).eval(), torch.device("cpu")

    def are_finite(self, weights: Iterable[torch.Tensor]) -> bool:
        return super().are_finite(weight.detach().cpu() for weight in weights)

    def weights_to_save(self, model: Any) -> dict[str, Any]:
        """On the host, where tied weights share their storage again. That is how saving finds them."""
        frozen = {weight for weight in model.parameters() if not weight.requires_grad and has_adapters(model)}
        tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor not in frozen}
        copies = {tensor: tensor.detach().cpu() for tensor in set(tensors.values())}
        return {name: copies[tensor] for name, tensor in tensors.items()}


def _recompiling(metrics: XlaMetrics) -> str:
    cause = (
        f"The model leaves {', '.join(metrics.host_ops)} to the host, and its graph may depend on what comes back."
        if metrics.host_ops
        else "Its graph differs from step to step, as under LayerDrop, which --set can switch off."
    )
    return (
        f"XLA keeps recompiling: {metrics.compilations:,} graphs in {metrics.steps:,} steps, which took "
        f"{metrics.compile_seconds:,.1f} s. {cause} PT_XLA_DEBUG_LEVEL=2 shows the line behind each."
    )


def use_barriers(model: torch.nn.Module) -> None:
    """Checkpoint with torch_xla's function. Without its barrier, the compiler merges a block's two runs into one."""
    for module in model.modules():
        if CHECKPOINT_FUNCTION in vars(module):
            setattr(module, CHECKPOINT_FUNCTION, _checkpointed)


def _checkpointed(block: Callable[..., Any], *args: Any) -> Any:
    """It is reentrant: gradients reach only positional inputs, and the weights only if one of those needs any."""
    keywords = {name: value for name, value in getattr(block, "keywords", {}).items() if torch.is_tensor(value)}

    def run(_: torch.Tensor, *inputs: Any) -> Any:
        with tracing():
            return block(*inputs[: len(args)], **dict(zip(keywords, inputs[len(args) :], strict=True)))

    return checkpoint(run, torch.zeros((), device="xla", requires_grad=True), *args, *keywords.values())


def read_counters() -> XlaMetrics:
    """They run for the whole process."""
    xla_model.wait_device_ops()
    compilations, compile_time = _count_and_sum("CompileTime")
    executions, execute_time = _count_and_sum("ExecuteTime")
    return XlaMetrics(
        compilations=compilations,
        compile_seconds=compile_time / _NANOSECONDS,
        executions=executions,
        execute_seconds=execute_time / _NANOSECONDS,
        transfers_to_device=_count_and_sum("TransferToDeviceTime")[0],
        to_device_bytes=int(_count_and_sum("OutboundData")[1]),
        transfers_from_device=_count_and_sum("TransferFromDeviceTime")[0],
        from_device_bytes=int(_count_and_sum("InboundData")[1]),
        host_ops={name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith(_HOST_OP)},
    )


def with_step(total: XlaMetrics, step: int, before: XlaMetrics, after: XlaMetrics) -> XlaMetrics:
    names = vars(total).keys() - {"steps", "last_compiling_step", "host_ops"}
    return dataclasses.replace(
        total,
        steps=total.steps + 1,
        last_compiling_step=step if after.compilations > before.compilations else total.last_compiling_step,
        host_ops=dict(Counter(total.host_ops) + (Counter(after.host_ops) - Counter(before.host_ops))),
        **{name: getattr(total, name) + getattr(after, name) - getattr(before, name) for name in names},
    )


def _count_and_sum(name: str) -> tuple[int, float]:
    return (metrics.metric_data(name) or (0, 0.0))[:2]


class Memory(NamedTuple):
    used_bytes: int
    peak_bytes: int
    """Since the process began. It cannot be reset."""
    limit_bytes: int


def read_memory(device: torch.device) -> Memory:
    """XLA's CPU runtime keeps no figures, so there they are the whole process's."""
    if runtime.device_type() == "CPU":
        status = Path("/proc/self/status").read_text()  # torch_xla runs only on Linux.
        used_bytes, peak_bytes = (int(status.partition(name)[2].split()[0]) * 1024 for name in ("VmRSS:", "VmHWM:"))
        return Memory(used_bytes, peak_bytes, psutil.virtual_memory().total)
    figures = xla_model.get_memory_info(device)
    return Memory(figures["bytes_used"], figures["peak_bytes_used"], figures["bytes_limit"])


class XlaMeter(Meter):
    kind = XLA
    api = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, empty_cache=lambda: None)

    def select(self) -> None:
        try:
            torch_xla.device()
        except RuntimeError as error:
            raise MemfitError(
                f"XLA's {runtime.device_type()} runtime, which PJRT_DEVICE names, does not start. {summarise(error)} "
                "A TPU needs `pip install 'torch_xla[tpu]'`, and serves one process. PJRT_DEVICE=CPU needs no TPU."
            ) from error

    def synchronize(self) -> None:
        """It waits for the graphs that were started, and starts none: that would cut the step's."""
        xla_model.wait_device_ops()

    def mark(self) -> None:
        used_bytes, peak_bytes, _ = read_memory(self.torch_device)
        self.readings.append(Reading(used_bytes, used_bytes, used_bytes, peak_bytes, peak_bytes))

    def describe(self) -> Hardware:
        limit_bytes, title = read_memory(self.torch_device).limit_bytes, f"XLA's {runtime.device_type()} runtime"
        version = f"torch_xla {torch_xla.__version__}"
        return Hardware(str(self.torch_device), title, limit_bytes, 0, version, None)
