"""Predictions for several devices."""

import json

import pytest
import ranked

import memfit
from memfit.core.catalogue import find_device
from memfit.core.device import collective_bytes
from memfit.core.units import MIB
from memfit.measurement.trials import on_all_ranks

WIDE = {"hidden_size": 1024, "intermediate_size": 4096}
JOB = {"batch": 1, "seq": 16}


@pytest.mark.slow
def test_every_real_rank_is_within_two_percent(model_folder):
    fsdp = {"parallel": "fsdp"}
    cases = [
        {"parallel": "zero3", "precision": "amp-bf16"},  # First, so that the others show what DeepSpeed leaves behind.
        {"parallel": "zero2", "grad_accum": 2},
        {"parallel": "zero1", "precision": "amp-fp16"},
        {"grad_accum": 2},
        {"bucket_view": True, "task": "sequence-classification"},
        fsdp | {"grad_accum": 3, "precision": "amp-fp16"},
        fsdp | {"grad_accum": 2, "sync_each_batch": True, "keep_gathered": True, "eval_batch": 8},
        fsdp | {"lora": 4, "checkpointing": True, "loss": "chunked"},
        {"tensor_parallel": 2, "seq": 128, "lora": 4, "loss": "chunked"},
        {"tensor_parallel": 2, "seq": 128, "precision": "amp-fp16", "eval_generate": 2},
        fsdp | {"context_parallel": 2, "seq": 128, "checkpointing": True},
    ]
    measured = ranked.measured_on_ranks(2, model_folder(vocab_size=1001), [JOB | case for case in cases])
    for case, ranks in zip(cases, measured, strict=True):
        errors = on_all_ranks(ranks).errors_by_rank
        assert len(errors) == 2 and max(map(abs, errors)) < 0.02, (case, errors)


def test_shards_shrink_with_their_group_and_not_beyond_it(model_folder):
    def state_bytes(**layout):
        return memfit.estimate(model_folder(**WIDE), "a10", **JOB, **layout).bytes_by_kind["optimizer_state"]

    sharded_bytes = state_bytes(devices=4, parallel="fsdp")
    assert sharded_bytes == pytest.approx(state_bytes(devices=4) / 4, rel=0.05)
    assert state_bytes(devices=1024, shard_group=4) == sharded_bytes


@pytest.mark.slow
def test_offloaded_shards_move_to_the_host(model_folder):
    options = JOB | {"devices": 2, "parallel": "fsdp", "grad_accum": 2, "sync_each_batch": True}
    folder = model_folder(**WIDE | {"num_hidden_layers": 6})
    kept, offloaded = (memfit.estimate(folder, "a10", offload=each, **options) for each in ((), "optimizer"))
    assert offloaded.bytes_by_kind["optimizer_state"] == 0 < kept.bytes_by_kind["optimizer_state"]
    assert offloaded.peak_allocated_bytes < kept.peak_allocated_bytes / 2
    assert offloaded.host_bytes_by_stage["offload"] >= 16 * offloaded.model.parameters
    assert offloaded.step_seconds > kept.step_seconds


def test_slower_links_take_longer_and_accumulation_adds_no_traffic(model_folder):
    def seconds(devices=8, **options):
        return memfit.estimate(model_folder(**WIDE), "a100-80gb", devices=devices, **JOB, **options).step_seconds

    slow = seconds(link="100MB/s")
    assert seconds() < slow / 10 and seconds(16, network="1Gbit/s") > 10 * seconds(16)
    assert seconds(link="100MB/s", grad_accum=8) < 1.2 * slow


def test_the_report_names_the_worst_rank_and_counts_nccl(run, model_folder):
    words = "estimate", model_folder(), "--device", "t4", "--devices", 4
    status, out, _ = run(*words)
    assert status == 0 and "Fits on 4 x t4: rank 0, the worst, needs" in out and "NCCL holds" in out
    several, one = (json.loads(run(*each, "--json")[1])["results"][0] for each in (words, words[:-2]))
    assert (
        several["world_size"] == 4 and several["bytes_by_kind"]["context"] > one["bytes_by_kind"]["context"] + 100 * MIB
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 6, "shard_group": 4}, "4 does not divide --devices 6"),
        ({"parallel": "ddp", "keep_gathered": True}, "--keep-gathered is for --parallel fsdp"),
        ({"parallel": "fsdp", "quantize": "int8", "lora": 4}, "cannot take --quantize"),
        ({"parallel": "fsdp", "optimizer": "adafactor"}, "cannot take --optimizer adafactor"),
        ({"devices": 2, "step_in_backward": True, "max_grad_norm": 0}, "before the other devices"),
        ({"devices": 10**6}, "past memfit's limit"),
        ({"devices": 2, "link": "nvlink"}, "no NVLink for t4"),
        ({"devices": 2, "network": "100"}, "--network: '100' is not a rate"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(model_folder, options, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.estimate(model_folder(), "t4", **options)


def test_layerdrop_is_refused_with_the_flag_that_ends_it(model_folder):
    folder = model_folder(model_type="opt", ffn_dim=64, word_embed_proj_dim=64, layerdrop=0.1)
    with pytest.raises(memfit.InputError, match="--set layerdrop=0"):
        memfit.estimate(folder, "t4", devices=2, parallel="fsdp")


@pytest.mark.parametrize(
    ("layout", "mesh"),
    [
        ({}, (1, 1, 1)),
        ({"devices": 8}, (8, 1, 1)),
        ({"devices": 8, "shard_group": 4}, (2, 4, 1)),
        ({"devices": 8, "replicas": 2}, (2, 1, 4)),
    ],
)
def test_the_flags_make_a_mesh(layout, mesh):
    assert memfit.Recipe(**layout).mesh[: len(mesh)] == mesh


@pytest.mark.parametrize(("devices", "replicas", "communicators"), [(2, 1, 2), (4, 1, 3), (4, 2, 3), (8, 2, 4)])
def test_a_pipeline_is_cut_with_room_for_each_communicator(devices, replicas, communicators):
    card = find_device("t4").in_layout(memfit.Recipe(devices=devices, parallel="pipeline", replicas=replicas))
    assert card.collective_bytes == collective_bytes(False, communicators)


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "communicators"), [(False, [2, 3, 2]), (True, [3, 3, 3])])
def test_a_pipelines_rank_counts_its_own_communicators(model_folder, tied, communicators):
    """One for all the ranks, one for each neighbour, and one for the ends if they share the embeddings."""
    folder = model_folder(num_hidden_layers=3, vocab_size=4096, tie_word_embeddings=tied)
    forecast = memfit.estimate(folder, "t4", devices=3, parallel="pipeline", partitioner="contiguous", **JOB)
    assert forecast.device.collective_bytes == collective_bytes(False, communicators[forecast.worst_rank])
