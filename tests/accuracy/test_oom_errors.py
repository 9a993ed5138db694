"""The allocator model and `explain` against the figures of public OOM errors. The causes are model-labelled."""

import pytest
from measured_runs import OOM_ERRORS, RUNS
from memory_errors import message, size

import memfit
from memfit.allocator.blocks import SMALL_SEGMENT_BYTES
from memfit.allocator.caching import CachingAllocator

FIGURES = "requested_bytes", "capacity_bytes", "allocated_bytes", "reserved_bytes", "free_bytes"
each_error = pytest.mark.parametrize("row", OOM_ERRORS.values(), ids=list(OOM_ERRORS))


def explained(row):
    """Without a traceback, so the figures alone decide."""
    requested, capacity, allocated, reserved, free = (row[name] for name in FIGURES)
    return memfit.explain(message(requested, capacity, allocated, reserved - allocated, free))


@each_error
def test_the_allocator_asks_the_driver_for_the_sizes_that_real_errors_print(row):
    """An error prints the size of the segment that was refused, so asking for it must give that size again."""
    allocator = CachingAllocator()
    allocator.allocate(row["requested_bytes"] - SMALL_SEGMENT_BYTES // 2)
    assert size(allocator.reserved_bytes) == size(row["requested_bytes"])


def test_real_reserved_memory_is_a_multiple_of_the_smallest_segment():
    """These sources give exact bytes."""
    exact = [run for run in RUNS.values() if run.id.startswith(("fitcheck", "preflight"))]
    assert exact and not any(run.measured["reserved_bytes"] % SMALL_SEGMENT_BYTES for run in exact)


@each_error
def test_the_figures_are_read_and_no_other_cause_is_named_with_confidence(row):
    diagnosis = explained(row)
    assert [getattr(diagnosis, name) for name in FIGURES] == pytest.approx([row[name] for name in FIGURES], rel=0.005)
    assert diagnosis.cause == row["cause"] or diagnosis.confidence == "low"


@pytest.mark.parametrize("name", ["split-segment", "four-processes-ci"])
def test_fragmentation_and_other_processes_show_in_the_figures(name):
    assert explained(OOM_ERRORS[name]).cause == OOM_ERRORS[name]["cause"]
