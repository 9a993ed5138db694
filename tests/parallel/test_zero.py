"""DeepSpeed's ZeRO, given by flags. Real ranks are compared in test_forecasts.py."""

import json
import os
import sys

import pytest
from script_models import LLAMA
from zero_runs import flags_and_trainer, forecast_with_every_view, leftovers

import memfit
from memfit.api.request import Request
from memfit.core import packages
from memfit.estimation.workers import simulate_in_worker
from memfit.parallel.zero import deepspeed_config
from memfit.process.worker import close_simulator

CARD = "a100-80gb"
JOB = {"batch": 1, "seq": 16, "devices": 4, "precision": "amp-bf16"}
WIDE = LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
BUCKET_BYTES = 2 * 500_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The worker that these tests share can import their helpers."""
    folder = tmp_path_factory.mktemp("zero")
    (folder / "config.json").write_text(json.dumps(WIDE))
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        close_simulator()
        yield str(folder)


def estimate(folder, parallel, **options):
    return memfit.estimate(folder, CARD, parallel=parallel, **JOB | options)


def in_worker(function, forecast):
    source = Request.read(forecast.job.model, {}).source
    return simulate_in_worker(function, source, forecast.job, forecast.recipe, forecast.device)


def test_the_config_leaves_to_trainer_what_it_can_and_names_each_offload():
    config = deepspeed_config(memfit.Recipe(parallel="zero3", offload="optimizer,parameters"))
    zero = config.pop("zero_optimization")
    assert zero["offload_optimizer"] == zero["offload_param"] == {"device": "cpu", "pin_memory": True}
    assert all(value in ("auto", {"enabled": "auto"}) for value in config.values())
    assert "offload_optimizer" not in deepspeed_config(memfit.Recipe(parallel="zero2"))["zero_optimization"]


@pytest.mark.parametrize(
    ("parallel", "options", "message"),
    [
        ("zero1", {"optimizer": "adafactor"}, "zero1 cannot take --optimizer adafactor"),
        ("zero2", {"optimizer": "sgd", "offload": "optimizer"}, "sgd with --offload optimizer"),
        ("zero2", {"offload": "parameters"}, "Add --parallel zero3"),
        ("zero2", {"loss": "chunked"}, "cannot take --loss chunked.*--kernels liger"),
        ("zero1", {"kernels": "cce"}, "cannot take --kernels cce"),
        ("zero3", {"tiling": True}, "cannot take --tiling"),
        ("zero3", {"compile": True}, "cannot take --compile"),
        ("zero3", {"lora": 4, "quantize": "nf4"}, "cannot take --quantize"),
        ("zero3", {"tensor_parallel": 2}, "goes with --parallel ddp or fsdp"),
    ],
)
def test_what_zero_cannot_run_is_refused_by_name(model_folder, parallel, options, message):
    with pytest.raises(memfit.InputError, match=message):
        estimate(model_folder(), parallel, **options)


def test_without_deepspeed_the_flag_says_how_to_install_it(model_folder, monkeypatch):
    monkeypatch.setattr(packages, "find_spec", lambda _: None)
    with pytest.raises(memfit.InputError, match=r"--parallel zero2 needs deepspeed\. Run `pip install deepspeed`"):
        estimate(model_folder(), "zero2")


def test_train_refuses_it_before_it_reads_any_data(model_folder, tmp_path):
    with pytest.raises(memfit.InputError, match=r"zero3.*fsdp"):
        memfit.train(model_folder(), tmp_path / "config.json", tmp_path / "out", "cpu", parallel="zero3", devices=2)


@pytest.mark.slow
def test_flat_buffers_are_counted_by_kind_and_offload_moves_them_to_the_host(folder):
    second, third = estimate(folder, "zero2", devices=2), estimate(folder, "zero3", devices=2)
    count = third.model.parameters
    assert count == second.model.parameters > 5_000_000
    for forecast in (second, third):  # A master copy and two moments, for half of the weights.
        assert forecast.bytes_by_kind["optimizer_state"] == pytest.approx(12 * count / 2, rel=0.1)
    assert second.bytes_by_kind["weights"] == pytest.approx(2 * count, rel=0.1)
    assert second.bytes_by_kind["gradients"] == pytest.approx(2 * BUCKET_BYTES, rel=0.02)
    assert third.bytes_by_kind["weights"] < second.bytes_by_kind["weights"]
    assert any("reduce_bucket_size 262,144" in text for text in third.assumptions)

    offloaded = estimate(folder, "zero3", devices=2, offload="optimizer,parameters")
    assert offloaded.bytes_by_kind["optimizer_state"] == 0
    assert offloaded.host_bytes_by_stage["offload"] > 18 * count and "offload" not in third.host_bytes_by_stage
    assert offloaded.step_seconds > third.step_seconds


@pytest.mark.slow
def test_a_job_leaves_nothing_for_the_next(folder):
    def figures(forecast):
        return forecast.peak_allocated_bytes, forecast.peak_reserved_bytes, forecast.step_seconds

    plain = estimate(folder, "ddp", attention="flash-attn")  # It shares ZeRO's worker.
    before = in_worker(leftovers, plain)
    third = estimate(folder, "zero3", eval_batch=1)
    estimate(folder, "zero1", devices=1, precision="fp16", offload="optimizer")
    with pytest.raises(memfit.InputError, match="momentum"):  # Once its weights have been sharded.
        estimate(folder, "zero3", optimizer_arg={"momentum": 1})
    assert in_worker(leftovers, plain) == before
    assert figures(estimate(folder, "ddp", attention="flash-attn")) == figures(plain)
    assert figures(estimate(folder, "zero3", eval_batch=1)) == figures(third) and third.fits


@pytest.mark.slow
def test_many_ranks_are_simulated_as_deepspeeds_own_loops_would(folder):
    short = estimate(folder, "zero3", devices=12, set={"hidden_size": 1024, "intermediate_size": 250})
    full = in_worker(forecast_with_every_view, short)
    assert short.phases[1] == full.phases[1]
    assert short.peak_allocated_bytes == full.peak_allocated_bytes
    assert short.peak_reserved_bytes == full.peak_reserved_bytes


@pytest.mark.slow
def test_flags_agree_with_a_trainer_script_that_has_the_same_config(folder):
    flags, script = flags_and_trainer(folder, JOB | {"parallel": "zero3", "lora": 16, "batch": 4, "seq": 512})
    for name in ("peak_allocated_bytes", "peak_device_bytes"):
        assert flags[name] == pytest.approx(script[name], rel=0.002)
    for kind in ("weights", "gradients", "optimizer_state"):
        assert flags["bytes_by_kind"][kind] == pytest.approx(script["bytes_by_kind"][kind], rel=0.02)
