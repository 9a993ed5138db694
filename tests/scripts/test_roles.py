"""Scripts on a mesh, and those whose ranks differ: one rank runs for each role, and the worst is the forecast."""

import sys

import pytest
from forked_scripts import forked_scripts  # noqa: F401
from script_models import LLAMA, write_model
from scripting import run_command, write_script

import memfit
from memfit.core.units import MIB
from memfit.reports.render import plain_text

pytestmark = pytest.mark.slow

START = """
    import json, os, sys, torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    torch.cuda.set_device(gpu := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=gpu)
    rank, ranks = dist.get_rank(), dist.get_world_size()
"""
ATTENTION = """
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.head_dim, self.wq, self.wo = 64, nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False)
        def forward(self, rows):
            heads = self.wq(rows).unflatten(-1, (-1, 64)).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return self.wo(mixed.transpose(1, 2).flatten(2))
"""
TENSOR = """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import *
    mesh = dist.init_device_mesh("cuda", (int(sys.argv[1]), int(sys.argv[2])), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Embedding(8192, 512), nn.RMSNorm(512), Attention(), nn.Linear(512, 8192, bias=False))
    parallelize_module(model.cuda(), mesh["tp"], {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2.wq": ColwiseParallel(input_layouts=Shard(1)),
        "2.wo": RowwiseParallel(),
        "3": ColwiseParallel(use_local_output=False),
    })
    if mesh["dp"].size() > 1:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for step in range(2):
        ids = torch.randint(8192, (2, 2048), device=gpu)
        with loss_parallel():
            F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def launch(folder, ranks, *parts, arguments=(), launcher="torch.distributed.run"):
    write_script(folder, *parts)
    machines = f"--nnodes={-(-ranks // 8)}", f"--nproc-per-node={min(ranks, 8)}"
    return run_command(folder, sys.executable, "-m", launcher, *machines, "train.py", *arguments)


def peaks(run):
    assert run.result, run.output
    return {load["rank"]: load["peak_allocated_bytes"] for load in run.result["ranks"]}


def layout(run, *names):
    assert run.result, run.output
    return [run.script["layout"][name] for name in ("parallel", *names)]


def test_a_chain_of_sends_runs_its_ends_and_one_between_and_each_hears_the_last(tmp_path, monkeypatch):
    script = """
        assert sys.argv[1] == f"--local-rank={rank % 8}" and os.environ["GROUP_RANK"] == str(rank // 8)
        print("rank", rank, "speaks")
        if rank == 0:
            open("prepared", "w").close()
        open("prepared").close()
        rows = torch.tensor([1024 * (rank == 0)], device=gpu)
        if rank:
            dist.recv(rows, rank - 1)
        if rank < ranks - 1:
            dist.send(rows * 2, rank + 1)
        kept = torch.empty(rows.item(), 2**22 if rank == ranks - 1 else 2**10, dtype=torch.uint8, device=gpu)
    """
    run = launch(tmp_path, 16, START, script, launcher="torch.distributed.launch")
    assert {rank: size // MIB for rank, size in peaks(run).items()} == {0: 1, 1: 2, 15: 16384}
    assert (run.result["verdict"], run.result["worst_rank"], run.output.count("speaks")) == ("does-not-fit", 15, 1)


def test_the_first_rank_runs_again_once_a_later_one_has_told_it_a_size(tmp_path):
    script = """
        sizes = [2**30 * rank]
        dist.broadcast_object_list(sizes, 1)
        kept = torch.empty(1 + sizes[0] * (rank == 0), dtype=torch.uint8, device=gpu)
    """
    run = launch(tmp_path, 2, START, script)
    assert (peaks(run)[0] // MIB, run.result["verdict"]) == (1024, "fits")


def test_a_rank_that_cannot_be_run_leaves_the_verdict_open(tmp_path):
    script = """
        assert rank == 0
        dist.gather(nn.Linear(8, 8).cuda()(torch.ones(8, device=gpu)).detach(), None, 1)
    """
    result = launch(tmp_path, 2, START, script).result
    (text,) = (each["text"] for each in result["findings"] if each["code"] == "rank-not-run")
    assert result["verdict"] == "unknown" and text.startswith("Rank 1 may need more, since it gathers")


def test_tensor_parallelism_divides_the_weights_and_the_loss(tmp_path):
    two, sharded = (
        launch(tmp_path, dp * tp, START, ATTENTION, TENSOR, arguments=(dp, tp)) for dp, tp in ((1, 2), (4, 8))
    )
    assert (layout(two, "tensor_parallel"), layout(sharded, "tensor_parallel")) == (["ddp", 2], ["fsdp", 8])
    for run, tensor, shards in ((two, 2, 1), (sharded, 8, 4)):
        state_bytes, logits = 8 * run.result["model"]["parameters"] / tensor / shards, run.result["largest_tensors"][0]
        assert run.result["bytes_by_kind"]["optimizer_state"] == pytest.approx(state_bytes, rel=0.02)
        assert logits["each_bytes"] == 4 * 2 * 2048 * 8192 // tensor and not run.result["ranks"]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [(4, "mesh of 1 dp x 3 tp takes 3 GPUs, which does not divide the 4 ranks."), (3, "model's 8 attention heads.")],
)
def test_a_mesh_that_does_not_divide_gets_one_sentence(tmp_path, ranks, message):
    run = launch(tmp_path, ranks, START, ATTENTION, TENSOR, arguments=(1, 3))
    assert run.status == 2 and message in " ".join(run.output.split()) and "Traceback" not in run.output


def test_from_pretrained_loads_only_its_slice_of_each_weight(tmp_path):
    write_model(tmp_path / "model", LLAMA)
    script = """
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained("model", tp_plan="auto")
        ids, weight = torch.ones(1, 64, dtype=torch.long, device=gpu), model.model.layers[0].mlp.up_proj.weight
        model(input_ids=ids, labels=ids).loss.backward()
        print(json.dumps({"share": weight.numel() / weight.to_local().untyped_storage().nbytes() * weight.itemsize}))
    """
    run = launch(tmp_path, 2, START, script)
    assert (run.printed(), layout(run, "tensor_parallel")) == ({"share": 2}, ["ddp", 2])


def test_ring_attention_under_a_causal_mask_runs_the_last_rank_too(tmp_path):
    script = """
        from torch.distributed.tensor.experimental import context_parallel
        model, mesh = Attention().to(gpu, torch.float16), dist.init_device_mesh("cuda", (ranks,))
        rows = torch.ones(1, 8192, 512, device=gpu, dtype=torch.float16)
        with context_parallel(mesh, buffers=[rows], buffer_seq_dims=[1]):
            model(rows).sum().backward()
    """
    run = launch(tmp_path, 4, START, ATTENTION, script)
    assert (list(peaks(run)), layout(run, "context_parallel")) == ([0, 3], ["ddp", 4])
    assert run.result["largest_tensors"][0]["each_bytes"] == 2 * 8192 * 512 * 2  # All the keys and values, gathered.


def test_a_pipeline_runs_its_first_a_middle_and_its_last_stage(tmp_path):
    script = """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        layer = nn.Linear(64 if rank == 0 else 256, 65536 if rank == ranks - 1 else 256).cuda()
        schedule = Schedule1F1B(PipelineStage(layer, rank, ranks, gpu), 6, loss_fn=F.cross_entropy)
        inputs = [torch.ones(600, 64, device=gpu)] * (rank == 0)
        schedule.step(*inputs, target=torch.ones(600, dtype=torch.long, device=gpu))
    """
    write_script(tmp_path, START, script)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=6", tmp_path / "train.py"]
    forecast = memfit.estimate_script(command, "t4")
    assert ([load.rank for load in forecast.ranks], forecast.worst_rank) == ([0, 1, 5], 5)
    assert forecast.recipe.parallel == "pipeline" and "stages-not-run" in [each.code for each in forecast.findings]
    report = " ".join(plain_text(forecast).split())
    assert "rank 5, the worst" in report and "it is rank 2 of 6" in report and "6 --parallel pipeline" in report


def test_zero_redundancy_optimizer_is_sized_by_its_largest_share(tmp_path):
    script = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        small, large = (nn.Linear(1024, width, bias=False).cuda() for width in (1024, 8192))
        groups = [{"params": [layer.weight]} for layer in (small, large)]
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, fused=True)
        large(small(torch.ones(1024, device=gpu))).sum().backward()
        optimizer.step()
        if len(sys.argv) > 1:
            optimizer.consolidate_state_dict()
            print(json.dumps({"states": rank or len(optimizer.state_dict()["state"])}))
    """
    found = peaks(launch(tmp_path, 2, START, script))
    assert found[1] - found[0] == 8 * 1024 * (8192 - 1024)
    saving = launch(tmp_path, 2, START, script, arguments=["save"])
    assert saving.printed() == {"states": 2} and peaks(saving)[0] >= found[0] + 2 * 8 * 1024 * 8192


def test_a_mesh_selects_the_gpu_of_a_rank_that_has_chosen_none(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_device_mesh("cuda", (2,))
        weight = torch.ones(2**20, device="cuda", requires_grad=True)
        weight.sum().backward()
        dist.broadcast(weight.grad, 1)
    """
    run = launch(tmp_path, 2, script)
    assert peaks(run).keys() == {0, 1}
    assert "shared-gpu" not in {finding["code"] for finding in run.result["findings"]}


def test_collectives_between_the_launchers_machines_take_the_network(tmp_path):
    script = """
        weight = torch.ones(2**26, device=gpu, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(3):
            weight.sum().backward()
            dist.all_reduce(weight.grad)
            optimizer.step()
    """
    write_script(tmp_path, START, script)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", tmp_path / "train.py"]
    forecast = memfit.estimate_script(command, "a100-40gb", network="1GB/s")
    assert forecast.step_seconds == pytest.approx(2 * 3 / 4 * 256 * MIB / 0.75e9, rel=0.05)
