"""Scripts that route tokens between ranks, and that use symmetric memory."""

import pytest
from forked_scripts import forked_scripts  # noqa: F401
from scripting import run_command, write_script

from memfit.core.units import MIB

JOIN = """
    import json, torch, torch.distributed as dist
    dist.init_process_group("nccl")
"""


@pytest.mark.slow
def test_a_script_gets_the_imbalance_at_which_it_stops_fitting(tmp_path):
    """Each rank has 2 of 8 experts, and keeps 1 GiB for each even share of tokens that it receives."""
    routing = """
        from torch.distributed._functional_collectives import all_to_all_single
        router = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(router.parameters())
        for _ in range(2):
            scores, chosen = router(torch.ones(512, 8, device="cuda")).topk(2)
            counts = torch.histc(chosen, bins=8, min=0, max=8)
            arriving = all_to_all_single(counts, None, None, dist.group.WORLD)
            sent, received = (each.view(4, 2).sum(1).tolist() for each in (counts, arriving))
            rows = all_to_all_single(scores.detach().view(-1, 1), received, sent, dist.group.WORLD)
            hidden = rows.repeat(1, 2**18)
            scores.sum().backward()
            optimizer.step()
            del hidden
    """
    write_script(tmp_path, JOIN, routing)
    flags = "--device t4 --memory 4GiB --margin 512MiB"
    run = run_command(tmp_path, "torchrun", "--nproc-per-node", 4, "train.py", flags=flags)
    assert run.result and run.result["verdict"] == "fits", run.output
    room = 1 + run.result["headroom_bytes"] / 2**30
    expected = {"most": 4, "fits_up_to": room - 0.5, "runs_out_from": room}
    assert run.result["imbalance"] == pytest.approx(expected, abs=0.05) and "routed" not in run.result


@pytest.mark.slow
def test_fused_collective_matmuls_keep_a_symmetric_workspace(tmp_path):
    fused = """
        import torch.distributed._symmetric_memory
        rows, weight, name = torch.empty(1024, 1024).cuda(), torch.empty(1024, 512).cuda(), dist.group.WORLD.group_name
        whole, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(rows, [weight], 0, name)
        part = torch.ops.symm_mem.fused_matmul_reduce_scatter(whole, weight, "sum", 0, name)
        print(json.dumps({"shapes": [each.shape for each in (whole, product, part)]}))
    """
    write_script(tmp_path, JOIN, fused)
    run = run_command(tmp_path, "torchrun", "--nproc-per-node", 4, "train.py", flags="--device h100")
    assert run.printed() == {"shapes": [[4096, 1024], [4096, 512], [1024, 512]]}, run.output
    assert run.result["bytes_by_module"]["(symmetric memory)"] == 4 * MIB
