"""Measure a real device's rates, one small benchmark for each family of kernels."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import date
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from memfit.core.calibration import Calibration, calibration_file, describe
from memfit.core.device import Speed
from memfit.core.errors import InputError
from memfit.core.units import MIB
from memfit.estimation.timing import CACHED_BYTES
from memfit.savers.internals import TorchDispatchMode
from memfit.simulator.layout import dtype_name
from memfit.training.devices import keeping_freed_memory, probe

_SECONDS_EACH = 0.06
_ROUNDS = 7
_COLD_COPIES = 32
_IDLE_SHARE = 0.85
_SHORTEST_BURST_SECONDS = 0.005
_WIDTH, _HEAD = 1024, 64
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def calibrate(name: str | None) -> Calibration:
    hardware = probe(name)
    if hardware.modelled_as is None:
        raise InputError(
            f"Nothing is predicted on {hardware.kind}, so there is nothing to calibrate. Give --device cpu or cuda."
        )
    title = describe(hardware.modelled_as)
    bench = Bench(torch.device(hardware.torch_name))
    # Whole rounds, so that a moment's load on the machine cannot spoil all the tries of one rate.
    with keeping_freed_memory(torch.device(hardware.torch_name)):  # As `train` runs.
        rounds = [dict(bench.rates()) for _ in range(_ROUNDS)]
    caveat = " while the machine was busy, so they are too long" * (bench.share_of_a_core < _IDLE_SHARE)
    speed = speed_from(rounds, f"a calibration of {title}, made on {date.today()}{caveat}")
    return Calibration(title, torch.__version__, speed, str(calibration_file(hardware.modelled_as)))


def speed_from(rounds: list[dict[str, float]], basis: str) -> Speed:
    rates = {key: statistics.harmonic_mean(sorted(each[key] for each in rounds)[1:-1]) for key in rounds[0]}
    by_dtype = {key.partition("/")[2]: rates.pop(key) for key in list(rates) if key.startswith("operands/")}
    return Speed(
        basis=basis,
        launch_seconds=1 / rates.pop("launch"),
        memory_bytes_per_second=rates.pop("memory"),
        link_bytes_per_second=rates.pop("link", None),
        cached_bytes_per_second=rates.pop("cached", None),
        fresh_bytes_per_second=rates.pop("fresh", None),
        product_bytes_per_second=by_dtype,
        work_per_second=rates,
    )


class _Matmul(NamedTuple):
    flops: int
    size_bytes: int
    seconds: float


class Bench:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cpu = device, device.type == "cpu"
        self._wall_seconds = self._processor_seconds = 0.0

    @property
    def share_of_a_core(self) -> float:
        """What this thread got while it only launched ops. Other processes took the rest."""
        return self._processor_seconds / self._wall_seconds

    def rates(self) -> Iterator[tuple[str, float]]:
        yield "launch", self._launches()
        yield from self._memory()
        yield from self._elementwise()
        for dtype in _DTYPES:
            yield from self._matmuls(dtype)
            yield from self._attention(dtype)

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self._device)

    def _seconds(self, work: Callable[[], object]) -> float:
        """The mean of several bursts, each long enough to hide the wait for the device."""
        times: list[float] = []
        repeats, deadline = 1, time.perf_counter() + _SECONDS_EACH
        work()
        while not times or time.perf_counter() < deadline:
            self._wait()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            self._wait()
            if (seconds := time.perf_counter() - start) < _SHORTEST_BURST_SECONDS:
                repeats *= 2
            else:
                times.append(seconds / repeats)
        return statistics.fmean(times)

    def _wait(self) -> None:
        if not self._on_cpu:
            torch.accelerator.synchronize(self._device)

    def _launches(self) -> float:
        """A real model so small that its step is all overhead.

        On the CPU, kernels of a real size push the interpreter out of the core's cache, which doubles that overhead.
        So a buffer is swept between the ops, and the sweeps' own time is taken off.
        """
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)).to(self._device)
        tokens = torch.zeros(1, 4, dtype=torch.long, device=self._device)

        def step() -> None:
            model(input_ids=tokens, labels=tokens).loss.backward()

        with _Counting() as counting:
            step()
        sweeping = _Sweeping()
        wall, processor = time.perf_counter(), time.process_time()
        with torch.autograd.graph.saved_tensors_hooks(sweeping, sweeping) if self._on_cpu else nullcontext():
            seconds = self._seconds(step)
        wall_seconds = time.perf_counter() - wall
        self._wall_seconds += wall_seconds
        self._processor_seconds += time.process_time() - processor
        return counting.kernels / (seconds * (1 - sweeping.seconds / wall_seconds))

    def _memory(self) -> Iterator[tuple[str, float]]:
        left, right, result = (torch.ones(16 * MIB, device=self._device) for _ in range(3))
        yield "memory", 3 * result.nbytes / self._seconds(lambda: torch.add(left, right, out=result))
        if not self._on_cpu:
            pinned = torch.empty(result.shape, device="cpu", pin_memory=True)
            yield "link", result.nbytes / self._seconds(lambda: pinned.copy_(result, non_blocking=True))
            return
        filling = self._seconds(lambda: [each.zero_() for each in (left, right, result)]) / 3
        mapping = self._seconds(lambda: [torch.zeros_like(result) for _ in range(3)]) / 3 - filling
        yield "fresh", result.nbytes / max(mapping, filling / 100)
        # As in a model: each result is the next op's input, and is written where nothing has been for a while.
        ring = left.zero_().view(-1, CACHED_BYTES // 16).unbind()
        turns = itertools.cycle([(ring[place - 1], ring[place - 2], ring[place]) for place in range(len(ring))])

        def add() -> None:
            first, second, target = next(turns)
            torch.add(first, second, out=target)

        yield "cached", 3 * ring[0].nbytes / self._seconds(add)

    def _elementwise(self) -> Iterator[tuple[str, float]]:
        rows = 512 if self._on_cpu else 16384
        values, result = self._random(rows, _WIDTH), self._random(rows, _WIDTH)
        mask, places = values > 2, torch.randint(_WIDTH, values.shape, device=self._device)
        weight = torch.nn.Parameter(values.clone())
        weight.grad = values
        benchmarks: dict[str, Callable[[], object]] = {
            "strided": lambda: torch.add(values.view(-1, _HEAD, _HEAD).mT, 1, out=result.view(-1, _HEAD, _HEAD)),
            "selection": lambda: torch.where(mask, values, values, out=result),
            "transcendental": lambda: functional.gelu(values),
            "softmax": lambda: values.softmax(-1),
            "norm": lambda: functional.layer_norm(values, (_WIDTH,)),
            "reduction": lambda: values.sum(-1),
            "random": lambda: result.bernoulli_(0.9),
            "indexing": lambda: torch.gather(values, 1, places, out=result),
            "adam": torch.optim.AdamW([weight], fused=True).step,
        }
        for family, work in benchmarks.items():
            yield family, values.numel() / self._seconds(work)

    def _matmuls(self, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
        """A wide layer is bound by arithmetic and a narrow one by its operands, so the two give both rates."""
        name = dtype_name(dtype)
        width, wide = 128, self._layer(128, 128, 128, dtype, copies=1)
        while wide.seconds < 0.004 and width < (_WIDTH if self._on_cpu else 4 * _WIDTH):  # Some dtypes are very slow.
            width *= 2
            wide = self._layer(width, width, width, dtype, copies=1)
        narrow = self._layer(width, width // 16, width // 2, dtype, copies=_COLD_COPIES)
        share = narrow.flops / wide.flops
        seconds_per_byte = (narrow.seconds - wide.seconds * share) / (narrow.size_bytes - wide.size_bytes * share)
        ceiling = wide.seconds / wide.size_bytes  # If the operands took all of the wide layer's time.
        seconds_per_byte = min(max(seconds_per_byte, ceiling / 100), ceiling / 2)
        yield f"product/{name}", wide.flops / (wide.seconds - wide.size_bytes * seconds_per_byte)
        yield f"operands/{name}", 1 / seconds_per_byte

    def _layer(self, rows: int, inputs: int, outputs: int, dtype: torch.dtype, copies: int) -> _Matmul:
        """The mean of a linear layer's three matmuls. Copies take turns, to miss the cache."""
        hidden, weight = self._random(rows, inputs, dtype=dtype), self._random(outputs, inputs, dtype=dtype)
        gradient, result = torch.empty_like(weight), hidden @ weight.T
        turns = itertools.cycle([(hidden.clone(), result.clone()) for _ in range(copies)])

        def work() -> None:
            torch.mm(hidden, weight.T, out=next(turns)[1])
            torch.mm(result, weight, out=next(turns)[0])
            torch.mm(next(turns)[1].T, hidden, out=gradient)

        size_bytes = hidden.nbytes + weight.nbytes + result.nbytes
        return _Matmul(2 * rows * inputs * outputs, size_bytes, self._seconds(work) / 3)

    def _attention(self, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
        name = dtype_name(dtype)
        heads, length = (2, 512) if self._on_cpu else (32, 2048)
        query = self._random(1, heads, length, _HEAD, dtype=dtype).requires_grad_()
        result = functional.scaled_dot_product_attention(query, query, query)
        forward = self._seconds(lambda: functional.scaled_dot_product_attention(query, query, query))
        backward = self._seconds(lambda: torch.autograd.grad(result, query, query.detach(), retain_graph=True))
        yield f"attention/{name}", 4 * query.numel() * length / forward
        yield f"attention-backward/{name}", 10 * query.numel() * length / backward


class _Sweeping:
    """It stays on the calling thread, so that `share_of_a_core` counts no others."""

    def __init__(self) -> None:
        self._buffer, self.seconds = torch.ones(CACHED_BYTES // 4).numpy(), 0.0

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        self._buffer += 1
        self.seconds += time.perf_counter() - start
        return tensor.detach()


class _Counting(TorchDispatchMode):
    """As the simulator counts: a view is no kernel."""

    kernels = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.kernels += not op.is_view
        return op(*args, **kwargs or {})
