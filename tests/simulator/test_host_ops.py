import resource

import pytest
import torch
from simulating import on

from memfit.core.units import GIB, MIB
from memfit.simulator import host_ops

pytestmark = pytest.mark.simulates


def weights(host, size_bytes):
    return host.unmaterialised_like(torch.empty(size_bytes // 4, device="meta"))


def as_library(code):
    return eval(code, {"__name__": "deepspeed.runtime", "torch": torch})


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_steps_a_huge_weight_in_no_ram(kind):
    with on("t4") as simulation, host_ops.offloading():
        host = simulation.host
        weight = torch.nn.Parameter(weights(host, 64 * GIB))
        optimizer = torch.optim.AdamW([weight], **kind)
        before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        weight.grad = torch.cat([weights(host, 32 * GIB).half()] * 2).float()
        simulation.recorder.kernels = []
        assert torch.nn.utils.clip_grad_norm_([weight], 0.5).item() == 1
        assert weight.grad.isfinite().all() and not weight.grad.isnan().any()
        overflow = torch.zeros(())
        torch._amp_foreach_non_finite_check_and_unscale_([weight.grad], overflow, torch.ones(()))
        assert not overflow
        optimizer.step()
        assert host.current_bytes == 4 * 64 * GIB
        assert optimizer.state[weight]["step"] == 1
        assert sum(each.size_bytes for each in simulation.recorder.kernels if each.family == "on-host") > 7 * 64 * GIB
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 2**18


def test_only_a_library_that_offloads_gets_large_tensors_without_values():
    with on("t4") as simulation:
        with host_ops.offloading():
            host = simulation.host
            made = as_library("torch.zeros(2**36), torch.ones(4), torch.ones(2**16, dtype=torch.int64)")
            assert list(map(host.is_unmaterialised, made)) == [True, False, False]
            assert torch.empty_like(made[0][:8], device="sim").device.type == "sim"
            assert made[0].new_full((3,), 2.0).tolist() == [2, 2, 2]
            assert (torch.ones(2**16) * 2.5).sum() == 2.5 * 2**16
            assert (torch.arange(3) / 2).dtype == (torch.tensor(1.0) * 2.0).dtype == torch.float32
            assert (torch.ones(2, dtype=torch.half) / 1e5).tolist() == pytest.approx([1e-5] * 2, rel=0.01)
        assert not host.is_unmaterialised(as_library("torch.zeros(2**16)"))


def test_pinned_blocks_are_rounded_and_stay_in_the_cache():
    with on("t4") as simulation, host_ops.offloading():
        host = simulation.host
        for _ in range(2):
            assert as_library("torch.empty(3 * 2**18, pin_memory=True)").is_pinned()
        assert (host.current_bytes, host.peak_bytes) == (0, 4 * MIB)
        assert weights(host, 5 * MIB).pin_memory().is_pinned()
        assert (host.held_bytes, host.peak_bytes) == (12 * MIB, 17 * MIB)
