"""Collectives on the simulated GPU: what any rank receives, and how long its tensors are held."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from simulating import SIM, on, simulated_changes, unknown
from torch.distributed import _functional_collectives as functional

from memfit.core.errors import SimulationError
from memfit.core.messages import Messages
from memfit.simulator.collectives import among_ranks

pytestmark = pytest.mark.simulates


@contextmanager
def as_rank(rank, earlier=None, device="a100-40gb", size=4):
    with on(device) as simulation, among_ranks(size, rank):
        simulation.messages = Messages(earlier.messages.own if earlier else {})
        yield simulation


def counts(*values):
    return torch.tensor(values, device=SIM)


def exchange(rank):
    first = rank == 0
    shape, piece, names, name = counts(3, 5) * first, counts(0), ["run-1" if first else None], [None]
    dist.broadcast(shape, 0)
    dist.scatter(piece, [counts(10 + each) for each in range(4)] if first else None, 0)
    dist.broadcast_object_list(names)
    dist.scatter_object_list(name, list("abcd") if first else None)
    length, notes = counts(7) * first, ["lengths" if first else None]
    if first:
        dist.send(length, 1)
        dist.send_object_list(notes, 1)
    else:
        dist.recv(length, rank - 1)
        dist.recv_object_list(notes, rank - 1)
    return shape.tolist(), piece.item(), names, name, length.item(), notes


def test_a_later_rank_receives_what_the_first_sent():
    with as_rank(0) as first:
        assert exchange(0) == ([3, 5], 10, ["run-1"], ["a"], 7, ["lengths"])
    with as_rank(3, first) as last:
        assert exchange(3) == ([3, 5], 13, ["run-1"], ["d"], 7, ["lengths"])
    assert not last.findings


def test_the_others_hold_what_this_rank_does():
    with as_rank(2):
        received, whole, piece, total = counts(0, 0, 0, 0), counts(0, 0, 0, 0), counts(0), counts(5)
        dist.all_to_all_single(received, counts(1, 2, 3, 4))
        rows = counts(*[0] * 12)
        dist.all_to_all_single(rows, torch.arange(10, device=SIM), [3] * 4, [1, 2, 3, 4])
        listed = [counts(0) for _ in range(4)]
        dist.all_to_all(listed, [counts(each) for each in range(4)])
        dist.gather(counts(9), gathered := [counts(0) for _ in range(4)], 2)
        dist.gather(counts(9), None, 0)
        dist.reduce(total, 2)
        dist.reduce(total, 1)
        with dist._coalescing_manager(device=torch.device(SIM)):
            dist.all_gather_into_tensor(whole, counts(6))
        dist.reduce_scatter(piece, [counts(each) for each in range(4)])
        from_left = counts(0)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, from_left, 1), dist.P2POp(dist.isend, total, 3)]):
            work.wait()
        permuted = functional.permute_tensor(counts(1, 2), [1, 2, 3, 0], dist.group.WORLD)
        found = received, rows, torch.cat(listed), torch.cat(gathered), whole, piece, from_left, permuted + 0
        expected = [[3] * 4, [3, 4, 5] * 4, [2] * 4, [9] * 4, [6] * 4, [8], [20], [1, 2]]
        assert [each.tolist() for each in found] == expected
        assert dist.new_group([0, 1]) == dist.GroupMember.NON_GROUP_MEMBER
        with pytest.raises(ValueError, match=r"cannot split 3 rows evenly over 4 ranks"):
            dist.all_to_all_single(counts(0, 0, 0), counts(1, 2, 3))


def test_what_nobody_has_sent_is_not_read_in_silence():
    with as_rank(0) as simulation:
        dist.broadcast(shape := counts(0, 0), 3)
        dist.recv(length := counts(1), 1)
        for received in (shape, length):
            with pytest.raises(SimulationError, match="unknown"):
                received.tolist()
        assert not simulation.findings
        dist.broadcast_object_list([None], 3)
        assert simulation.findings.pop("unknown-message").effect == "no-verdict"
        dist.recv(torch.zeros(2, dtype=torch.long), 1)
        assert "unknown-message" in simulation.findings


def test_tensors_are_held_until_the_wait_or_the_next_call():
    with as_rank(1) as simulation:
        whole, flag = unknown(400), unknown(1)
        with simulated_changes(simulation) as changes:
            work = dist.all_gather_into_tensor(whole, unknown(100), async_op=True)
            unknown(2)
            work.wait()
            unknown(3)
            dist.all_reduce(unknown(50), async_op=True)
            unknown(4)
            dist.all_reduce(flag)
            dist.all_gather(list(whole.chunk(4)), whole[:100])
    assert changes == [400, 8, -8, -400, 12, -12, 200, 16, -16, -200, 1600, -1600]


def test_gloo_works_in_a_copy_and_nccl_in_place():
    for device, expected in (("a100-40gb", []), ("cpu", [1600, -1600] * 2)):
        with as_rank(0, device=device) as simulation:
            whole, piece = unknown(400), unknown(100)
            with simulated_changes(simulation) as changes:
                dist.all_gather_into_tensor(whole, piece)
                dist.reduce_scatter_tensor(piece, whole)
        assert changes == expected


def test_a_collective_is_timed_with_its_group_and_whether_work_hides_it():
    with as_rank(3, size=8) as simulation:
        group, rows = dist.new_group([1, 3, 5, 7]), unknown(200)
        kernels = simulation.recorder.kernels = []
        dist.all_reduce(rows, group=group)
        work = dist.all_to_all_single(rows, rows, async_op=True)
        rows.add_(1)
        work.wait()
    found = [(each.family, each.size_bytes, each.work, each.stride, each.is_awaited) for each in kernels[:2]]
    assert found == [("all-reduce", 800, 4, 2, True), ("all-to-all", 800, 8, 1, False)]
