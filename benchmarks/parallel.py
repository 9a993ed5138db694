"""Write docs/benchmarks/parallel.md: DDP and FSDP2 against real GPU runs, real CPU ranks and two hosts.

python benchmarks/parallel.py [--keep DIR]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import parallel_hosts
from kept_parts import read_keeper
from page_markdown import Blocks, mib, prose, save, signed, table
from reference_results import predict, worst
from reference_runs import ABSENT, RUNS_FILE, load_runs
from small_configs import small_config

import memfit
from memfit.api.request import Request
from memfit.core.catalogue import find_device
from memfit.process.worker import call_simulator
from memfit.reports.flags import spell_options

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks/parallel.md"
FSDP = {"parallel": "fsdp"}
CPU_CASES: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"devices": 2}),
    ("gpt2", {"devices": 2, "bucket_view": True, "grad_accum": 2}),
    ("bert", {"devices": 4, "task": "masked-lm"}),
    ("llama", FSDP | {"devices": 2, "grad_accum": 3, "precision": "amp-bf16"}),
    ("qwen3", FSDP | {"devices": 3, "precision": "amp-fp16"}),
    ("t5", FSDP | {"devices": 2, "checkpointing": True, "grad_accum": 2, "sync_each_batch": True}),
    ("gpt2", FSDP | {"devices": 2, "lora": 4, "keep_gathered": True}),
    ("mixtral", FSDP | {"devices": 4, "shard_group": 2, "loss": "chunked"}),
]
SCALE_JOB = {"batch": 1, "seq": 4096, "precision": "amp-bf16", "checkpointing": True}
SCALE_LAYOUTS = [{}, FSDP | {"devices": 64}, FSDP | {"devices": 1024}, {"devices": 64}, {"devices": 1024}]


def references() -> list[dict[str, Any]]:
    results = (predict(run) for run in load_runs() if run.parallel and run.tier == "current")
    return [{"id": r.run.id} | {name: (c.measured_bytes, c.error) for name, c in r.figures.items()} for r in results]


def cpu_ranks() -> list[dict[str, Any]]:
    rows = []
    for model_type, options in CPU_CASES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(small_config(model_type)))
            result = memfit.measure(folder, "cpu", batch=2, seq=32, **options)
        rows.append(
            {
                "job": f"{model_type} `{spell_options(options)}`",
                "peak": result.peak_allocated_bytes,
                "error": result.error,
            }
        )
    return rows


def scale() -> list[dict[str, Any]]:
    """The layouts take turns, and each keeps its best."""
    rounds = [[call_simulator("parallel:seconds_to_estimate", layout) for layout in SCALE_LAYOUTS] for _ in range(2)]
    return [{"layout": spell_options(each), "seconds": min(s)} for each, *s in zip(SCALE_LAYOUTS, *rounds, strict=True)]


def seconds_to_estimate(layout: dict[str, Any]) -> float:
    from memfit.estimation.estimator import forecast_job

    request, start = Request.read("llama-3.1-70b", SCALE_JOB | layout), time.process_time()
    forecast_job(request.source, request.job, request.recipes[0], find_device("h100-80gb"))
    return time.process_time() - start


def hosts() -> dict[str, float] | None:
    if not parallel_hosts.can_make_hosts():
        return None
    with tempfile.TemporaryDirectory() as folder:
        return parallel_hosts.killed_and_resumed(Path(folder))


def page(runs: list[Any], ranks: list[Any], times: list[Any], two_hosts: dict[str, float] | None) -> Blocks:
    yield "# Several devices: benchmarks"
    yield prose("`benchmarks/parallel.py` writes this page. memfit's own code has never run on several GPUs.")
    yield "## Against real GPUs"
    allocated, reserved = (worst(run[name][1] for run in runs if name in run) for name in ("allocated", "reserved"))
    yield prose(f"""
        Other people measured these runs: [accuracy](gpu-runs.md) has the method. The worst error is {signed(allocated)}
        for allocated memory, with a target of 1%, and {signed(reserved)} for reserved, with a target of 5%. Their FSDP2
        runs have no autocast, and memfit's do. Runs of FSDP1, and older ones, are not predicted.
    """)

    def cells(run: dict[str, Any], name: str) -> tuple[str, str]:
        return (mib(run[name][0]), signed(run[name][1])) if name in run else ("", "")

    header = "run | allocated, MiB > | error > | reserved, MiB > | error >"
    yield table(header, ((run["id"], *cells(run, "allocated"), *cells(run, "reserved")) for run in runs))
    yield "## Against real CPU ranks"
    yield prose("`memfit measure` on small models, at a batch of 2 x 32, on the worst rank. The target is 2%.")
    yield table("job | measured, bytes > | error >", ((r["job"], f"{r['peak']:,}", signed(r["error"])) for r in ranks))
    yield "## The time to estimate"
    yield prose(f"""
        Llama-3.1-70B with `{spell_options(SCALE_JOB)}`, measured in processor time after imports. The target is twice
        the time of one device.
    """)
    one = times[0]["seconds"]
    rows = (
        (f"`{t['layout']}`" if t["layout"] else "one device", f"{t['seconds']:.1f} s", f"{t['seconds'] / one:.2f}")
        for t in times
    )
    yield table("layout | time > | ratio >", rows)
    yield "## Two hosts"
    if two_hosts is None:
        yield "Not measured: it needs root and iproute2."
        return
    yield prose(f"""
        Two network namespaces ran {parallel_hosts.STEPS} steps of FSDP2 with dropout under `torchrun`, and one rank was
        killed. Both launchers had ended {two_hosts["stop_seconds"]:.1f} s later. The run resumed from step
        {two_hosts["resumed_from_step"]}, and the largest difference between its weights and an unbroken run's was
        {two_hosts["difference"]:g}.
    """)


def main() -> None:
    kept = read_keeper(__doc__)
    if not RUNS_FILE.exists():
        raise SystemExit(ABSENT)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])  # For the simulator's process.
    save(PAGE, page(*map(kept, (references, cpu_ranks, scale, hosts))))
    print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
