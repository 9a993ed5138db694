"""Why a prediction misses: each cause is a difference between a run and its flags, undone in a second prediction.

They were all found after the miss was seen. They explain errors, and no headline figure uses them.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reference_results import Result
from reference_runs import HEADLESS, SIXTEEN_BIT_AUTOCAST, Run, options

from memfit.api.request import Request
from memfit.core.catalogue import find_device
from memfit.process.worker import NO_GPU, Worker


@dataclass(frozen=True)
class Cause:
    name: str
    explanation: str
    applies: Callable[[Run], bool]
    habit: str | None = None
    """A function of `reference_habits`."""
    flags: dict[str, Any] = field(default_factory=dict)
    card_fields: Callable[[Run], dict[str, Any]] = lambda _: {}


def _is_before(version: str | None, limit: tuple[int, int]) -> bool:
    return version is not None and tuple(map(int, re.findall(r"\d+", version)[:2])) < limit


def _had_small_workspace(run: Run) -> bool:
    return find_device(run.card).capability >= (10, 0) and (run.torch is None or _is_before(run.torch, (2, 9)))


CAUSES = (
    Cause("no head", "The script's loss is the mean square of the last hidden state.", HEADLESS.applies, "remove_head"),
    Cause(
        "autocast",
        "The script autocasts over bf16 weights. This checks that the habit changes nothing.",
        lambda run: SIXTEEN_BIT_AUTOCAST.applies(run) and run.precision == "bf16",
        "autocast_over_bf16",
    ),
    Cause(
        "shared process",
        "Earlier runs in the same process had left cuBLAS's workspaces in the cache, which shifts later blocks.",
        lambda run: bool(re.search("one process|share a process", run.notes, re.IGNORECASE)),
        "inherit_workspaces",
    ),
    Cause(
        "cast after loading",
        "The model was built in bf16 on the GPU and then cast, so its fp32 weights lie among freed blocks.",
        lambda run: "then cast with .float()" in run.notes,
        "build_in_bf16_then_cast",
    ),
    Cause(
        "old loss",
        "transformers 4.48 copied the logits to shift them, and took GPTBigCode's loss in bf16 where it now upcasts.",
        lambda run: run.task == "causal-lm" and _is_before(run.transformers, (4, 49)),
        "copy_logits_to_shift_them",
    ),
    Cause(
        "forced mask",
        "With no cache and no mask, transformers 4.56 and 4.57 built a mask anyway, in case sequences were packed. "
        "That sent grouped heads in fp32 to the efficient kernel; with no mask they now take the math kernel. The "
        "run does not record its version, so this is inferred from the match.",
        lambda run: "4.56 or later" in run.notes and run.loop.get("use_cache") is False,
        flags={"padding": "padded"},
    ),
    Cause(
        "small workspace",
        "memfit gives a Blackwell card cuBLAS workspaces of 32 MiB, as torch 2.13 does. These runs, on torch 2.8 or "
        "an unrecorded version, match the 8.125 MiB of earlier cards. This is inferred from the match.",
        _had_small_workspace,
        card_fields=lambda _: {"capability": (8, 9)},
    ),
    Cause(
        "old context",
        "The run reports what it held outside the allocator, which is several times today's figure for the card.",
        lambda run: {"device_bytes", "outside_allocator_bytes"} <= run.measured.keys(),
        card_fields=lambda run: {"context_bytes": run.measured["outside_allocator_bytes"]},
    ),
    Cause(
        "zeroed gradients",
        "Before torch 2, `zero_grad` kept the gradients and AdamW looped over the weights. The version is inferred.",
        lambda run: "zeroed in place" in run.notes or "torch 1.x" in run.notes,
        "zero_gradients_in_place",
        flags={"optimizer_impl": "single"},
    ),
    Cause(
        "old softmax",
        "Before torch 1.11, softmax kept its input for backward as well as its output. The version is inferred from "
        "the source's date.",
        lambda run: "January 2022" in run.notes,
        "keep_softmax_input",
    ),
)


def causes_of(run: Run) -> list[Cause]:
    return [cause for cause in CAUSES if cause.applies(run)]


def predict_again(runs: Iterable[Run]) -> Iterator[Result]:
    """Each run that has a cause and a figure, with all of its causes undone."""
    with Worker(NO_GPU | {"PYTHONPATH": str(Path(__file__).parent)}) as worker:
        for run in runs:
            if run.ran_out_of_memory or not (causes := causes_of(run)):
                continue
            flags, card = options(run), find_device(run.card)
            for cause in causes:
                flags |= cause.flags
                card = dataclasses.replace(card, **cause.card_fields(run))
            habits = [cause.habit for cause in causes if cause.habit]
            request = Request.read(run.config_folder, flags)
            yield Result(run, worker.call("reference_habits:forecast", request, card, habits))
