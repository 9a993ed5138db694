"""LED-large on a P100, predicted with more and more savers."""

import itertools
from typing import Any

import memfit
from benchmarks.running import Lines, Options, table
from memfit.core.units import format_bytes
from memfit.reports.flags import spell_options

_JOB = {"batch": 2, "target_seq": 1024, "global_tokens": 1, "precision": "amp-fp16", "optimizer": "adamw"}
_LENGTHS = 6144, 16384
_ADDED: tuple[dict[str, Any], ...] = (
    {},
    {"checkpointing": True},
    {"attention": "windowed"},
    {"loss": "chunked", "tiling": True},
    {"offload": "activations,optimizer"},
)


def run(options: Options) -> Lines:
    recipes, lengths = options.some(itertools.accumulate(_ADDED, dict.__or__)), options.some(_LENGTHS)
    rows = ([spell_options(savers) or "none", *(_cell(seq, savers) for seq in lengths)] for savers in recipes)
    yield from table(spell_options(_JOB), " | ".join(["savers", *(f"{seq:,} tokens" for seq in lengths)]), rows)


def _cell(seq: int, savers: dict[str, Any]) -> str:
    forecast = memfit.estimate("led-large", "p100", seq=seq, **_JOB, **savers)
    pinned_bytes = forecast.host_bytes_by_stage.get("offload")
    host = f", with {format_bytes(pinned_bytes)} on the host" if pinned_bytes else ""
    return f"{forecast.verdict}: {format_bytes(forecast.peak_device_bytes)}{host}"
