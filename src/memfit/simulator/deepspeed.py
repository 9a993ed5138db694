"""DeepSpeed's engine runs as it is. This decides the values that it branches on, and names the ranks that differ.

Paths are in its repository, at 0.20.4. Its compiled ops are in `extensions/deepspeed_ops.py`.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from memfit.core.errors import SimulationError
from memfit.core.patches import add, refusing
from memfit.simulator import state, zero_loops
from memfit.simulator.imports import patch, when_imported

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
CONFIG = "deepspeed.runtime.config:DeepSpeedConfig"

_FLAT_ZERO = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_OVERFLOW_CHECKERS = (
    "deepspeed.runtime.utils:CheckOverflow",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3",
    _FLAT_ZERO,
)
_REFUSED_CLASSES = {
    "deepspeed.runtime.pipe.module:PipelineModule": "pipeline engine (PipelineModule)",
    "deepspeed.moe.layer:MoE": "mixture-of-experts layers (MoE)",
    "deepspeed.inference.engine:InferenceEngine": "inference engine (init_inference)",
}
_REFUSED_SETTINGS = {
    "autotuning.enabled": "autotuner",
    "compile.deepcompile": "DeepCompile",
    "expert_parallel.enabled": "expert parallelism (AutoEP)",
    "hybrid_engine.enabled": "hybrid engine",
    "zero_optimization.offload_optimizer.super_offload": "SuperOffload",
    "zero_optimization.reflow": "Reflow",
    "zero_optimization.zenflow": "ZenFlow",
    "zero_optimization.zero_quantized_gradients": "ZeRO++ quantization",
    "zero_optimization.zero_quantized_nontrainable_weights": "ZeRO++ quantization",
    "zero_optimization.zero_quantized_weights": "ZeRO++ quantization",
}
_NORM_BYTES = 8  # runtime/zero/utils.py, `get_norm_dtype`
_FP32_BYTES = 4
_SAME_NEED = 0.001
"""A rank that needs less than this share more than another is not worth a simulation."""


@functools.cache
def install() -> None:
    for owner, what in _REFUSED_CLASSES.items():
        patch(f"{owner}.__init__")(refusing(f"memfit cannot simulate DeepSpeed's {what}. It simulates ZeRO 0 to 3."))
    _never_overflow()
    _compare_partitions()
    zero_loops.install()

    @patch("deepspeed.runtime.zero.utils:assert_ints_same_as_other_ranks")
    def compare_traces(original: Any, ints: list[int]) -> None:
        """Every rank calls its modules in the same order."""
        if dist.get_rank():
            state.current().recorder.synchronize()
        else:
            original(ints)

    @when_imported("deepspeed.sequence.cross_entropy")
    def join_vocabulary(module: Any) -> None:
        """From 0.20, AutoTP asks each rank where its part begins, and here all would give the same answer."""
        add(module, _validate_vocab_shard_bounds=_whole_vocabulary)


def _whole_vocabulary(size: int, _start: int, _end: int, group: Any, _device: Any) -> int:
    """The first part is the longest, so no label is out of this range."""
    return size * (1 if group is None else dist.get_world_size(group))


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    for key, what in _REFUSED_SETTINGS.items():
        if setting(config, key) not in (None, False):
            raise SimulationError(f"memfit cannot simulate DeepSpeed's {what}. Take {key} out of its config.")
    for key in (f"zero_optimization.offload_{part}.device" for part in ("optimizer", "param")):
        if setting(config, key) == "nvme":
            raise SimulationError(f'memfit cannot simulate DeepSpeed\'s NVMe offload. Set {key} to "cpu".')


def setting(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _never_overflow() -> None:
    """A step that overflows skips the update, and with it the optimizer's state."""

    @patch(*(f"{owner}.has_overflow" for owner in _OVERFLOW_CHECKERS))
    def check_gradients(original: Any, *args: Any, **kwargs: Any) -> bool:
        original(*args, **kwargs)
        state.current().assume("No gradient overflows, so DeepSpeed skips no optimizer step.")
        return False

    def check_norm(_: Any) -> bool:
        state.current().recorder.synchronize()
        return False

    # 0.19 has no such function. If it moves, `take_step` says so.
    when_imported("deepspeed.runtime.utils")(functools.partial(add, is_invalid_grad_norm=check_norm))

    @patch(f"{ENGINE}._take_model_step")
    def take_step(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        skipped = engine.skipped_steps
        original(engine, *args, **kwargs)
        if engine.skipped_steps > skipped:
            raise SimulationError("DeepSpeed took a value that memfit guessed for an overflow, and skipped its update.")


def _compare_partitions() -> None:
    """Only ZeRO-1 and ZeRO-2 cut across weights. ZeRO-3 gives every rank an equal part of each."""
    watched: weakref.WeakKeyDictionary[Any, _Partitions] = weakref.WeakKeyDictionary()

    @patch(f"{_FLAT_ZERO}.__init__")
    def make(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not state.current().rank:
            watched[optimizer] = _Partitions()

    @patch(f"{_FLAT_ZERO}.reduce_independent_p_g_buckets_and_remove_grads")
    def add_gradient(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if partitions := watched.get(optimizer):
            partitions.note_level(optimizer)
        original(optimizer, *args, **kwargs)

    @patch(f"{_FLAT_ZERO}.reduce_ipg_grads")
    def reduce(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if partitions := watched.get(optimizer):
            partitions.note_bucket(optimizer)
        original(optimizer, *args, **kwargs)

    @patch(f"{_FLAT_ZERO}.step")
    def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if partitions := watched.pop(optimizer, None):
            for rank, why in partitions.worst_ranks(optimizer).items():
                state.current().differing_ranks.setdefault(dist.get_global_rank(optimizer.dp_process_group, rank), why)
        return original(optimizer, *args, **kwargs)


class _Partitions:
    """Finds, from the first rank's first step, the ranks that can need the most. Their own runs give the figures.

    runtime/zero/stage_1_and_2.py cuts one flat buffer of weights into equal partitions. A rank keeps the whole gradient
    of each weight that touches its partition, in a buffer made when the first of them is reduced. It also copies its
    part of each gradient to fp64, for the norm. Under offload it keeps nothing, and takes the norm as it reduces.
    """

    def __init__(self) -> None:
        self._levels: list[int] = []
        """What is allocated as the backward pass goes on, but for this rank's buffer."""
        self._reduced_at: dict[tuple[int, int], int] = {}
        """By group and weight: its place among those levels, in the last backward pass."""
        self._passes: Counter[tuple[int, int]] = Counter()

    def note_level(self, optimizer: Any) -> None:
        card, buffer = state.current().recorder.card, getattr(optimizer, "grads_in_partition", None)
        self._levels.append(card.allocator.allocated_bytes - getattr(buffer, "nbytes", 0) if card else 0)

    def note_bucket(self, optimizer: Any) -> None:
        self.note_level(optimizer)
        weights = [(group, weight) for bucket in optimizer.ipg_buckets.values() for group, _, weight in bucket.params]
        self._reduced_at.update(dict.fromkeys(weights, len(self._levels) - 1))
        self._passes.update(weights)

    def worst_ranks(self, optimizer: Any) -> dict[int, str]:
        """At most one for each moment at which memory can peak."""
        kept: Counter[int] = Counter()
        norm: Counter[int] = Counter()
        reducing: Counter[int] = Counter()
        ahead = self._levels.copy()
        for place in reversed(range(len(ahead) - 1)):
            ahead[place] = max(ahead[place : place + 2])
        for (group, index), place in self._reduced_at.items():
            weight = optimizer.param_dict[index]
            for rank in optimizer.param_to_partition_ids[group][index]:
                elements = min(
                    weight.numel() - optimizer.grad_start_offset[group][rank][index],
                    optimizer.partition_size[group] - optimizer.grad_partition_insertion_offset[group][rank][index],
                )
                norm_bytes = int(elements) * _NORM_BYTES
                # One that is too large for a bucket stays on the GPU until the pass ends.
                kept[rank] += weight.nbytes * (
                    not optimizer.cpu_offload or weight.numel() > optimizer.reduce_bucket_size
                )
                norm[rank] = max(norm[rank], norm_bytes)
                level_bytes = self._levels[place] + norm_bytes if optimizer.cpu_offload else ahead[place]
                reducing[rank] = max(reducing[rank], level_bytes)
        buffers = 2 if max(self._passes.values(), default=0) > 1 and not optimizer.cpu_offload else 1
        # Every rank flattens its partition's gradients and casts them, which hides a smaller copy for the norm.
        cast_bytes = int(max(optimizer.partition_size)) * (_FP32_BYTES + optimizer.dtype.itemsize)
        needs = {
            "it receives its partition's gradients when most is allocated": {
                rank: reducing[rank] + buffers * kept[rank] for rank in kept
            },
            "it keeps the most gradients": kept,
            "its partition has the largest part of one weight": {
                rank: kept[rank] + max(norm[rank], cast_bytes) for rank in kept if not optimizer.cpu_offload
            },
        }
        named: dict[int, str] = {}
        for why, by_rank in needs.items():
            worst = max(by_rank, key=lambda rank: (by_rank[rank], kept[rank], norm[rank]), default=0)
            covered_bytes = max(by_rank.get(rank, 0) for rank in (0, *named))
            if by_rank.get(worst, 0) - covered_bytes > _SAME_NEED * max(self._levels, default=0):
                named[worst] = why
        return named
