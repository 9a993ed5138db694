"""The processes of a run: how they start, what they hold, and how they end."""

import json
import signal
import socket
import subprocess
import sys

import bare_ranks
import psutil
import pytest
import ranked
import torch
import transformers

import memfit
from memfit.parallel.ranks import join
from memfit.process.ranks import RankInfo
from memfit.training.devices import probe

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back")


def ranks_under(pid):
    return [child for child in psutil.Process(pid).children() if "memfit.process.worker" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return ranked.on_ranks(2, ranked.load_and_offload, str(folder))


def test_ranks_listen_on_loopback_only():
    by_rank = ranked.on_new_ranks(2, bare_ranks.listening_addresses)
    assert {address for addresses in by_rank for address in addresses} in ({"127.0.0.1"}, {"::1"})


@linux_only
@pytest.mark.slow
def test_no_rank_holds_the_whole_model_while_it_loads(seen):
    assert all(rank["load"] < 0.8 for rank in seen), seen


@pytest.mark.slow
def test_offloaded_shards_learn_the_same(seen):
    assert all(rank["offload"][0] == rank["offload"][1] for rank in seen)


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", "last rank's own trouble"), pytest.param("dies", "ended by SIGKILL", marks=pytest.mark.slow)],
)
def test_the_rank_that_fails_is_the_one_shown_and_none_is_left(how, message):
    before = set(psutil.Process().children())
    with pytest.raises(memfit.MemfitError, match=f"^Rank 1: .*{message}"):
        ranked.on_new_ranks(2, bare_ranks.fail_on_last_rank, how)
    assert set(psutil.Process().children()) == before


@pytest.mark.slow
def test_a_signal_to_the_command_stops_every_rank_after_a_checkpoint(model_folder, tmp_path):
    (tmp_path / "text.txt").write_text("the card is full again " * 200)
    flags = "--data text.txt --tokenizer bytes --from-scratch --seq 16 --batch 1 --steps 100000 --device cpu --json"
    command = [sys.executable, "-m", "memfit", "train", model_folder(), *flags.split(), "--output", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([*command, "--devices", "2", "--parallel", "fsdp"], **pipes) as process:
        assert any(line.startswith("Step 1/") for line in process.stderr)
        ranks = ranks_under(process.pid)
        process.send_signal(signal.SIGTERM)
        summary = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, summary["stopped_by"], summary["world_size"]) == (130, "SIGTERM", 2)
    assert summary["predicted"]["world_size"] == 2
    assert (tmp_path / "out" / f"checkpoint-{summary['steps']}" / "optimizer").is_dir()
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)


def test_more_cards_than_exist_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(memfit.InputError, match="--devices is 4 on this machine, which has 2 cuda devices"):
        probe("cuda", RankInfo(0, 4, 0, 4))


def test_a_port_in_use_is_refused(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        with pytest.raises(memfit.InputError, match="is in use"):
            join(RankInfo(0, 2, 0, 2), "cpu")


def test_devices_must_agree_with_the_launcher(monkeypatch, model_folder, tmp_path):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(memfit.InputError, match="the launcher started 2"):
        memfit.train(model_folder(), "text.txt", tmp_path / "out", devices=4)


def test_too_many_processes_are_refused_before_any_starts(model_folder, tmp_path):
    with pytest.raises(memfit.InputError, match="up to 16 processes"):
        memfit.train(model_folder(), "text.txt", tmp_path / "out", "cpu", devices=64)
