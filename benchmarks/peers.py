"""The reference runs as other estimators predict them. The results are kept in `peers.json`.

pip install --target /tmp/preflight torch-preflight
PYTHONPATH=/tmp/preflight python benchmarks/peers.py --refresh all
"""

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reference_runs import ABSENT, RUNS_FILE, Run, load_runs, options

from memfit.api.request import Request
from memfit.core.catalogue import find_device

RESULTS_FILE = Path(__file__).with_suffix(".json")

Figures = dict[str, int]


class Unsupported(Exception):
    """The peer has no setting for this run."""


@dataclass(frozen=True)
class Peer:
    name: str
    package: str
    predict: Callable[[Run], Figures]
    settings: str


def _memtracker(run: Run) -> Figures:
    import peers_memtracker

    return peers_memtracker.peak_bytes(run)


def _accelerate(run: Run) -> Figures:
    from accelerate.commands.estimate import estimate_training_usage

    if run.lora or not run.optimizer.startswith("adam"):
        raise Unsupported("it sizes only Adam on every weight")
    dtype = "float32" if run.precision == "fp32" or run.precision.startswith("amp") else "float16"
    parameters, _ = _parameter_counts(run)
    return {"allocated_bytes": max(estimate_training_usage(4 * parameters, dtype).values())}


def _preflight(run: Run) -> Figures:
    from torch_preflight import vram
    from torch_preflight.vram.providers import hub, static

    if run.quantize:
        raise Unsupported("it has no 4-bit weights")
    profile = static.resolve(run.model)
    if profile is None:
        config = run.config
        shape = hub.shape_from_config(config)
        if config["model_type"] == "t5":
            shape = dataclasses.replace(shape, decoder_layers=config["num_decoder_layers"], activation_family="t5")
        profile = static.from_shape(shape)
    parameters, trainable = _parameter_counts(run)
    shape = dataclasses.replace(profile.shape, has_lm_head=run.task in ("causal-lm", "masked-lm", "seq2seq"))
    if run.target_seq:
        shape.encoder_seq_len = run.seq
    profile = dataclasses.replace(profile, param_count=parameters, trainable_params=trainable, shape=shape)
    precision = "amp" if run.precision.startswith("amp") else {"fp32": "fp32"}.get(run.precision)
    config = vram.RunConfig(
        batch_size=run.batch,
        seq_len=run.target_seq or run.seq,
        precision=vram.PrecisionMode(precision or f"pure-{run.precision}"),
        optimizer=vram.OptimizerKind(options(run)["optimizer"]),
        gradient_checkpointing=run.checkpointing,
        flash_attention=run.has_fused_attention or run.attention == "block_sparse" or "attention_window" in run.config,
        accumulation_steps=run.grad_accum,
    )
    parts = vram.estimate_config(profile, config, with_remediations=False).breakdown
    reserved_bytes = parts.total - parts.cuda_context
    return {"allocated_bytes": reserved_bytes - parts.fragmentation, "reserved_bytes": reserved_bytes}


def _parameter_counts(run: Run) -> tuple[int, int]:
    """All, and the trainable. The formulas are given exact counts, in place of their own."""
    import torch

    from memfit.training.workload import Workload

    flags = {name: value for name, value in options(run).items() if not name.startswith("optimizer")}
    request = Request.read(run.config_folder, flags)
    with torch.device("meta"):
        model = Workload.build(request.source, request.job, request.recipes[0], find_device(run.card)).summary()
    return model.parameters, model.trainable_parameters


PEERS = (
    Peer(
        "MemTracker",
        "torch",
        _memtracker,
        "PyTorch's own tracker, running two of memfit's training steps under `FakeTensorMode`. Its statistics per "
        "module are switched off, since they raise on frozen weights, and so is the gradient scaler. The tensors are "
        "fake CPU ones, as they must be without a GPU, so they take the CPU's kernels; with a GPU at hand it may do "
        "better. Where the run's attention was fused, its dropout is set to zero, so that the CPU fuses it too. Its "
        "peak total is compared with allocated memory. It has no figure for reserved memory, and so no verdict.",
    ),
    Peer(
        "accelerate",
        "accelerate",
        _accelerate,
        "The `Training using Adam` column of `accelerate estimate-memory`, from the exact parameter count: the float32 "
        "row for fp32 weights, autocast included, and the float16 row for 16-bit weights. It is compared with "
        "allocated memory. It leaves activations out by design, and takes no batch size or length.",
    ),
    Peer(
        "torch-preflight",
        "torch-preflight",
        _preflight,
        "Its cost model, on its bundled shape for the model or else the shape that it reads from the config, with "
        "exact parameter counts and the run's head. `flash_attention` is on wherever the run's attention is fused, "
        "sparse or windowed. Its total less its context is compared with reserved memory, and that less its "
        "fragmentation term with allocated. It takes Adam's state to be fp32 even for 16-bit weights, which puts "
        "those runs high. Its constants were calibrated on the `preflight-*` runs, among others.",
    ),
)


def load_results() -> dict[str, Any]:
    """For each peer: its `version`, and under `runs` each run's figures, or why it is `unsupported` or `failed`."""
    return json.loads(RESULTS_FILE.read_text()) if RESULTS_FILE.exists() else {}


def refresh(peer: Peer, runs: list[Run]) -> None:
    results = {"version": version(peer.package), "transformers": version("transformers"), "runs": {}}
    for run in runs:
        results["runs"][run.id] = _attempt(peer, run)
        print(peer.name, run.id, results["runs"][run.id], flush=True)
    RESULTS_FILE.write_text(json.dumps(load_results() | {peer.name: results}, indent=1, sort_keys=True) + "\n")


def _attempt(peer: Peer, run: Run) -> dict[str, Any]:
    try:
        return peer.predict(run)
    except Unsupported as reason:
        return {"unsupported": str(reason)}
    except ImportError:
        raise
    except Exception as error:  # Whatever else stops a peer is its result.
        cause = error.__cause__ or error
        return {"failed": f"{type(cause).__name__}: {textwrap.shorten(str(cause), 125, placeholder=' ...')}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--refresh", required=True, choices=["all", *(peer.name for peer in PEERS)])
    parser.add_argument("runs_files", nargs="*", type=Path, help="more runs, in the form of gpu-runs.json")
    arguments = parser.parse_args()
    if not RUNS_FILE.exists():
        raise SystemExit(ABSENT)
    runs = [run for run in load_runs(arguments.runs_files) if not run.parallel]
    for peer in PEERS:
        if arguments.refresh in ("all", peer.name):
            refresh(peer, runs)


if __name__ == "__main__":
    main()
