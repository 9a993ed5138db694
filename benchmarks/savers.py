"""Measure every saver beside plain transformers, check its prediction, and write docs/benchmarks/savers.md."""

import dataclasses
import os
import platform
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import savers_blocks
import savers_chunked
import savers_windowed
import torch
import transformers
from architectures import small_case
from page_markdown import Blocks, prose, save, signed, table
from savers_equivalence import TOLERANCE, small_model, train, worst_difference
from savers_ratio import Ratio

import memfit
from memfit.core.catalogue import find_device
from memfit.core.units import format_bytes
from memfit.estimation.estimator import forecast_job
from memfit.measurement.steps import cpu_peak_bytes

PAGE = Path(__file__).parents[1] / "docs/benchmarks/savers.md"

EACH: dict[str, dict[str, Any]] = {
    "windowed attention": {"attention": "windowed"},
    "chunked loss": {"chunk_tokens": 24},
    "tiling": {"tile_tokens": 100},
    "checkpointing, half of the blocks": {"checkpoint_blocks": "50%"},
    "checkpointing, selective": {"checkpoint_mode": "selective"},
    "step in backward": {"step_in_backward": True},
}
EACH["all together"] = {option: value for savers in EACH.values() for option, value in savers.items()}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "bert": {},
    "t5": {},
    "longformer": {"global_tokens": 3},
    "led": {"global_tokens": 3, "set": {"max_encoder_position_embeddings": 128}},
}

LED = {"batch": 2, "target_seq": 1024, "global_tokens": 1, "precision": "amp-fp16", "optimizer": "adamw"}
LED_FLAGS: dict[str, dict[str, Any]] = {
    "none": {},
    "`--checkpointing`": {"checkpointing": True},
    "`--attention windowed --checkpointing`": {"checkpointing": True, "attention": "windowed"},
    "and `--loss chunked --tiling`": {
        "checkpointing": True,
        "attention": "windowed",
        "loss": "chunked",
        "tiling": True,
    },
}
LED_FLAGS["and `--offload activations,optimizer`"] = [*LED_FLAGS.values()][-1] | {"offload": "activations,optimizer"}
LED_LENGTHS = (6144, 16384)


def page() -> Blocks:
    yield "# Savers: benchmarks"
    yield prose(
        f"""Written by `python benchmarks/savers.py`, on one thread of an {platform.machine()} CPU, with torch
        {version("torch")} and transformers {version("transformers")}. No figure here was measured on a GPU:
        `make gpu-check` runs the same comparisons on one. [Savers](../savers.md) describes the flags."""
    )
    yield "## Time and memory, measured"
    yield prose(
        """Forward and backward in fp32, beside plain transformers in the same run. Memory is the allocator's peak above
        what was held before, so it counts gradients and leaves out weights. The rows from tiling on include a fused
        AdamW update. Offload moves nothing on the CPU, so it has no row."""
    )
    ratios = [ratio for part in (savers_windowed, savers_chunked, savers_blocks) for ratio in part.measure()]
    yield table("case|time>|memory>|plain time>|plain memory>|speed>|memory ratio>|target", map(_ratio_row, ratios))
    yield "## Results and predictions, against real runs"
    yield prose(
        f"""The worst case over small configs of {", ".join(MODELS)}. The difference is that of the loss, any gradient
        or any weight's update from the plain model's, relative to its norm, over two fp32 steps without dropout; the
        target is {TOLERANCE:.0e}. The error is that of the predicted peak against the CPU's; the target is 1%."""
    )
    differences = {name: max(_differences(savers)) for name, savers in EACH.items()}
    rows = ((name, f"{differences[name]:.1e}", signed(max(_errors(EACH[name]), key=abs))) for name in EACH)
    yield table("saver|difference>|error of the prediction>", rows)
    yield "## LED-large on a P100, predicted"
    yield prose(
        f"""Batch {LED["batch"]}, targets of {LED["target_seq"]:,} tokens, one global token, amp-fp16 and AdamW. Sizes
        are for the whole device, which has {format_bytes(find_device("p100").memory_bytes)}."""
    )
    header = "|".join(["savers", *(f"{seq:,} tokens>" for seq in LED_LENGTHS)])
    yield table(header, ([name, *(_led_cell(seq, LED_FLAGS[name]) for seq in LED_LENGTHS)] for name in LED_FLAGS))


def _ratio_row(ratio: Ratio) -> list[str]:
    cells = [ratio.case, f"{ratio.saved.seconds:.2f} s", format_bytes(ratio.saved.peak_bytes)]
    if ratio.plain is None:
        return [*cells, "", "", "", "", ""]
    cells += [f"{ratio.plain.seconds:.2f} s", format_bytes(ratio.plain.peak_bytes)]
    targets = [f"{ratio.min_speedup}x"] if ratio.min_speedup else []
    targets += [f"1/{ratio.min_memory_ratio}"] if ratio.min_memory_ratio else []
    verdict = f"{', '.join(targets)}: {'met' if ratio.meets_targets else '**missed**'}" if targets else ""
    return [*cells, f"{ratio.speedup:.2f}x", f"1/{ratio.memory_ratio:.1f}", verdict]


def _cases(savers: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    for model_type, job in MODELS.items():
        fitting = {name: value for name, value in savers.items() if name != "attention" or "global_tokens" in job}
        if fitting:
            yield model_type, job, fitting


def _differences(savers: dict[str, Any]) -> Iterator[float]:
    for model_type, job, fitting in _cases(savers):
        model, batch = small_model(model_type, **job)
        yield worst_difference(train(model, batch), train(model, batch, **fitting))[0]


def _errors(savers: dict[str, Any]) -> Iterator[float]:
    for model_type, job, fitting in _cases(savers):
        case = small_case(model_type, max_grad_norm=0, **job)
        recipe = dataclasses.replace(case.recipe, **fitting)
        predicted_bytes = forecast_job(case.source, case.job, recipe, find_device("cpu")).peak_allocated_bytes
        yield predicted_bytes / cpu_peak_bytes(case.source, case.job, recipe) - 1


def _led_cell(seq: int, savers: dict[str, Any]) -> str:
    forecast = memfit.estimate("led-large", "p100", seq=seq, **LED, **savers)
    pinned_bytes = forecast.host_bytes_by_stage.get("offload")
    host = f", with {format_bytes(pinned_bytes)} on the host" if pinned_bytes else ""
    return f"{forecast.verdict.replace('-', ' ')}: {format_bytes(forecast.peak_device_bytes)}{host}"


def main() -> None:
    os.environ |= {"KINETO_LOG_LEVEL": "6", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    save(PAGE, page())


if __name__ == "__main__":
    main()
