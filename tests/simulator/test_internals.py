"""Each test fails if a release of PyTorch moves a private name, or changes what the simulator relies on it for."""

import copy

import pytest
import torch
from simulating import SIM, on, real_changes, simulated_changes, unknown
from torch.utils.checkpoint import checkpoint

from memfit.simulator import internals

pytestmark = pytest.mark.simulates


def test_a_storage_is_released_with_its_last_view():
    with on("t4") as simulation, simulated_changes(simulation) as changes:
        view = unknown(4, 8)[1:].t()
        other = unknown(2)
        del view, other
    assert changes == [128, 8, -128, -8]


def test_strides_survive_even_for_dimensions_of_one():
    with on("t4"):
        assert torch.empty_strided((2, 1, 3), (3, 99, 1), device=SIM).stride() == (3, 99, 1)


def test_gradients_add_up_in_place_as_in_a_real_run():
    def run(device):
        hidden = torch.empty(1024, device=device, requires_grad=True) * 2
        (hidden.sin() + hidden.cos() + hidden.exp()).sum().backward()

    with real_changes() as real:
        run("cpu")
    with on("cpu") as simulation, simulated_changes(simulation) as simulated:
        run(SIM)
    assert [size for size in simulated if abs(size) > 8] == [size for size in real if abs(size) > 8]


def test_backward_is_credited_to_the_forward_line():
    with on("t4") as simulation:
        loss = unknown(64, requires_grad=True).sin().sum()
        forward = simulation.recorder.allocations[1].site
        simulation.recorder.sites.phase = "backward"
        loss.backward()
        backward = simulation.recorder.allocations[-1].site
    assert (backward.phase, backward.line) == ("backward", forward.line)
    assert forward.line.startswith("test_internals.py:")


@pytest.mark.parametrize("place", ["hook", "recomputation"])
def test_an_error_inside_backward_arrives_and_does_not_abort(place):
    calls = []

    def fail_in_backward(tensor):
        calls.append(None)
        if place == "hook" or len(calls) > 1:
            raise KeyError("planted")
        return tensor.sin().cos()

    with on("t4"):
        hidden = unknown(8, requires_grad=True) * 2
        if place == "hook":
            hidden.register_hook(fail_in_backward)
        else:
            hidden = checkpoint(fail_in_backward, hidden, use_reentrant=False)
        with pytest.raises(KeyError, match="planted"):
            hidden.sum().backward()
        assert (unknown(3) + 1).shape == (3,)


def test_moving_a_module_keeps_its_weights_tied():
    with on("t4"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        model[1].weight = model[0].weight
        model.to(SIM)
        assert model[1].weight is model[0].weight
        assert model[0].weight.device.type == SIM


def test_a_deep_copy_is_allocated_and_keeps_known_values():
    with on("t4") as simulation:
        tensors = [torch.arange(4, device=SIM), torch.nn.Parameter(unknown(16))]
        with simulated_changes(simulation) as changes:
            known, weight = copy.deepcopy(tensors)
        assert (changes, known.tolist(), type(weight)) == ([32, 64], [0, 1, 2, 3], torch.nn.Parameter)


def test_complex_multiplication_is_differentiated():
    with on("t4"):
        pairs = unknown(4, 2, requires_grad=True)
        rotated = torch.view_as_complex(pairs) * torch.polar(unknown(4), unknown(4))
        torch.view_as_real(rotated).sum().backward()
        assert pairs.grad.shape == (4, 2)


def test_kernels_leave_with_their_simulation():
    with on("cpu"):
        assert internals.has_kernel("dropout", "AutogradPrivateUse1")
    assert not internals.has_kernel("dropout", "AutogradPrivateUse1")
