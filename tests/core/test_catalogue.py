import pytest
from measured_runs import RUNS

from memfit import InputError, devices
from memfit.core.catalogue import find_device
from memfit.core.units import GIB


def test_every_card_is_plausible_and_sourced():
    assert len(devices()) >= 25
    for device in devices():
        assert 0 < device.context_bytes < 2 * GIB < device.memory_bytes
        assert all(device.sources[figure] for figure in ("memory", "context", "specs"))
        assert find_device(device.name) == find_device(device.title) == device


def test_every_reference_card_is_there_under_its_name():
    assert {run.card for run in RUNS.values()} <= {device.name for device in devices()}


@pytest.mark.parametrize("typed", ["RTX4090", "rtx_4090", "NVIDIA GeForce RTX 4090"])
def test_names_read_as_typed(typed):
    assert find_device(typed).name == "rtx-4090"


def test_an_ambiguous_name_is_not_guessed():
    with pytest.raises(InputError, match="a100-40gb") as error:
        find_device("a100")
    assert "a100-80gb" in str(error.value)


def test_memory_alone_describes_a_card_and_admits_the_rest_is_estimated():
    device = find_device(None, "12GiB")
    assert device.memory_bytes == 12 * GIB
    assert set(device.estimated_figures) == {"context", "specs"}


def test_memory_replaces_only_the_memory_of_a_named_card():
    device = find_device("t4", "8GiB")
    assert (device.memory_bytes, device.capability) == (8 * GIB, (7, 5))
