"""A job under ZeRO, given by flags and as a Trainer script."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

from scripting import run_command

import memfit
from memfit.parallel.zero import deepspeed_config
from memfit.reports.render import json_text

_SCRIPT = Path(__file__).with_name("script_jobs") / "zero_job.py"


def flags_and_trainer(folder, options, card="a100-80gb"):
    """Both forecasts, as their JSON. `folder` holds the model's config."""
    options = {"task": "causal-lm"} | options
    flags = memfit.estimate(str(folder), card, **options)
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", options["devices"]
    arguments = folder, json.dumps(options), json.dumps(deepspeed_config(flags.recipe))
    script = run_command(folder, *launcher, _SCRIPT, *arguments, flags=f"--device {card}")
    assert script.result, script.output
    return json.loads(json_text(flags)), script.result


def forecast_with_every_view(*job):
    """In the worker, with DeepSpeed's own loops over the ranks."""
    from memfit.estimation.estimator import forecast_job

    with mock.patch("memfit.simulator.zero_loops.FEW_RANKS", sys.maxsize):
        return forecast_job(*job)


def leftovers(*_):
    """In the worker: what outlives its jobs."""
    import torch
    from transformers.integrations import is_deepspeed_zero3_enabled

    from memfit.simulator.storage import live_storages

    gc.collect()
    weights = sum(storage.size_bytes for storage in live_storages())
    return weights, torch.nn.functional.linear.__name__, is_deepspeed_zero3_enabled(), os.environ.get("LOCAL_RANK")
