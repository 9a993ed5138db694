"""The measured runs as other estimators predict them without a GPU. CASE: a peer's name.

MemTracker is slow on the large models. torch-preflight is left out unless it is installed.
"""

import dataclasses
import textwrap
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version

from accelerate.commands.estimate import estimate_training_usage
from measured_runs import CONFIGS, RUNS, Run, median, predict, worst

from benchmarks.estimation import _memtracker
from benchmarks.running import Lines, Options, signed, table
from memfit.core.catalogue import find_device

Figures = dict[str, int]


class Unsupported(Exception):
    """The peer has no setting for this run."""


def run(options: Options) -> Lines:
    runs = [RUNS["preflight-gpt2-b4-s128"]] if options.quick else [one for one in RUNS.values() if not one.is_parallel]
    for name in options.cases or _PEERS:
        package, peer = _PEERS[name]
        try:
            title = f"{name} ({package} {version(package)})"
        except PackageNotFoundError:
            yield f"\nNot measured: {package} is not installed."
        else:
            yield from _compare(title, peer, runs)


def _compare(title: str, peer: Callable[[Run], Figures], runs: list[Run]) -> Lines:
    """memfit's errors are over exactly the runs that the peer answers."""
    pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}

    def row(run: Run) -> tuple[str, str]:
        try:
            answers = peer(run)
        except Unsupported as reason:
            return run.id, str(reason)
        except Exception as error:  # Whatever else stops a peer is its result.
            return run.id, textwrap.shorten(f"failed: {error.__cause__ or error!r}", 140)
        cells = []
        for figure, ours in predict(run.id).figures.items():
            if figure in answers:
                theirs = answers[figure] / ours.measured_bytes - 1
                pairs.setdefault(("scored" if run.is_scored else "other", figure), []).append((theirs, ours.error))
                cells.append(f"{figure} {signed(theirs)}, {signed(ours.error)}")
        return run.id, "; ".join(cells)

    yield from table(title, "run | its error, and memfit's", map(row, runs))
    rows = (
        (*key, len(found), *(f"{median(side):.2%}, {signed(worst(side))}" for side in zip(*found, strict=True)))
        for key, found in pairs.items()
    )
    yield from table(f"{title}, in all", "runs | figure | answered | its median and worst errors | memfit's", rows)


def _has_fused_attention(run: Run) -> bool:
    """Where bf16 is emulated, sdpa falls back to the math kernel."""
    falls_back = "bf16" in run.options["precision"] and find_device(run.card).emulates_bf16
    return run.options["attention"] != "eager" and not falls_back


def _tracked(run: Run) -> Figures:
    return {"allocated": _memtracker.peak_bytes(run, _has_fused_attention(run))}


def _accelerate(run: Run) -> Figures:
    """The column `Training using Adam` of `accelerate estimate-memory`. It leaves activations out by design."""
    if "lora" in run.options or not run.options["optimizer"].startswith("adam"):
        raise Unsupported("it sizes only Adam on every weight")
    dtype = "float16" if run.options["precision"] in ("bf16", "fp16") else "float32"
    return {"allocated": max(estimate_training_usage(4 * _parameter_counts(run)[0], dtype).values())}


def _preflight(run: Run) -> Figures:
    """It takes Adam's state to be fp32 even for 16-bit weights. It was calibrated on the `preflight-*` runs."""
    from torch_preflight import vram
    from torch_preflight.vram.providers import hub, static

    job, config = run.options, CONFIGS[run.model]
    if "quantize" in job:
        raise Unsupported("it has no 4-bit weights")
    profile = static.resolve(run.model)
    if profile is None:
        shape = hub.shape_from_config(config)
        if config["model_type"] == "t5":
            shape = dataclasses.replace(shape, decoder_layers=config["num_decoder_layers"], activation_family="t5")
        profile = static.from_shape(shape)
    parameters, trainable = _parameter_counts(run)
    shape = dataclasses.replace(profile.shape, has_lm_head=job["task"] in ("causal-lm", "masked-lm", "seq2seq"))
    if "target_seq" in job:
        shape.encoder_seq_len = job["seq"]
    profile = dataclasses.replace(profile, param_count=parameters, trainable_params=trainable, shape=shape)
    precision = {"bf16": "pure-bf16", "fp16": "pure-fp16", "fp32": "fp32"}.get(job["precision"], "amp")
    is_sparse = config["model_type"] == "big_bird" or "attention_window" in config
    settings = vram.RunConfig(
        batch_size=job["batch"],
        seq_len=job.get("target_seq", job["seq"]),
        precision=vram.PrecisionMode(precision),
        optimizer=vram.OptimizerKind(job["optimizer"]),
        gradient_checkpointing=job.get("checkpointing", False),
        flash_attention=_has_fused_attention(run) or is_sparse,
        accumulation_steps=job.get("grad_accum", 1),
    )
    parts = vram.estimate_config(profile, settings, with_remediations=False).breakdown
    reserved_bytes = parts.total - parts.cuda_context
    return {"allocated": reserved_bytes - parts.fragmentation, "reserved": reserved_bytes}


def _parameter_counts(run: Run) -> tuple[int, int]:
    """All, and the trainable. The formulas are given exact counts, in place of their own."""
    model = predict(run.id).forecast.model
    return model.parameters, model.trainable_parameters


_PEERS = {
    "MemTracker": ("torch", _tracked),
    "accelerate": ("accelerate", _accelerate),
    "torch-preflight": ("torch-preflight", _preflight),
}
