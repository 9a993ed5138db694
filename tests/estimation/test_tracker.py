"""The tracker and its labels, driven by hand."""

import copy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from memfit.core.catalogue import find_device
from memfit.core.job import Job, Recipe
from memfit.core.units import MIB
from memfit.estimation.tracker import Step, Tracker
from memfit.simulator.device import simulate
from memfit.simulator.recorder import NAMED_FOLDERS

pytestmark = pytest.mark.simulates


@contextmanager
def tracking(has_equal_steps=True):
    with simulate(find_device("t4")) as simulation:
        tracker = Tracker(simulation, has_equal_steps)
        with tracker.tracking(), simulation.torch_device:
            yield tracker


def take_step(tracker, work):
    tracker.begin_step()
    tracker.enter("forward")
    loss = work()
    tracker.enter("backward")
    loss.backward()
    tracker.enter("optimizer")
    del loss
    tracker.end_step()


def result(tracker, local_ranks=1):
    trace, device = tracker.recorder.trace(), tracker.simulation.device
    notes = {"assumptions": (), "warnings": (), "findings": ()}
    return tracker.result(trace, Job("model"), Recipe(), device, local_ranks=local_ranks, **notes)


def shapes_of(kind, run):
    return {each.shape for each in run.trace.allocations if each.kind == kind}


@pytest.mark.parametrize("leaks", [False, True])
def test_equal_steps_settle_at_the_second_unless_they_keep_something(leaks):
    with tracking() as tracker:
        model, kept, settled = nn.Linear(8, 8), [], []
        for _ in range(3):
            take_step(tracker, lambda: (kept.append(torch.ones(8) if leaks else None), model(torch.ones(8)).sum())[1])
            settled.append(tracker.has_settled())
    assert settled == [False, not leaks, not leaks]


@pytest.mark.parametrize(
    ("peaks", "has_settled"),
    [([9, 5, 5, 5], False), ([9, 5, 5, 5, 5], True), ([1, 5, 5, 5, 6], False), ([1, 7, 5, 6, 4], True)],
)
def test_other_steps_must_stay_level(peaks, has_settled):
    with tracking(has_equal_steps=False) as tracker:
        tracker.steps += [Step(peaks_bytes={0: peak * MIB}) for peak in peaks]
        assert tracker.has_settled() == has_settled


def test_host_ram_is_for_a_whole_machine_and_offloaded_memory_stays():
    with tracking(has_equal_steps=False) as tracker:
        tracker.note_host("load", 100)
        tracker.note_host("save", 30, on_every_rank=False)
        tracker.note_host("save", 5)
        tracker.note_host("resume", 0)
        tracker.note_host("offload", 2)
        assert result(tracker, local_ranks=4).host_bytes_by_stage == {"load": 400, "save": 38, "offload": 8}


def test_only_pinned_memory_that_holds_the_cards_values_counts_as_offloaded():
    with tracking() as tracker:
        host = tracker.simulation.host
        batch = host.mark_pinned(torch.ones(MIB, device="cpu"))
        for _ in range(2):
            host.mark_pinned(host.unmaterialised_like(batch))
        assert (host.offloaded_peak_bytes, host.peak_bytes) == (4 * MIB, 8 * MIB)


def test_a_table_of_positions_is_not_taken_for_the_vocabulary():
    config = transformers.GPT2Config(vocab_size=100, n_positions=256, n_embd=16, n_layer=1, n_head=1)
    with tracking() as tracker:
        model, ids = transformers.GPT2LMHeadModel(config), torch.ones(2, 256, dtype=torch.long)
        tracker.labels.add_model(model)
        take_step(tracker, lambda: model(ids, labels=ids).loss)
        assert {shape[-1] for shape in shapes_of("logits", result(tracker))} == {100}


def test_a_cast_of_the_heads_weight_is_not_logits():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(100, 16), nn.Parameter(torch.ones(16, 100))

        def forward(self, ids):
            return self.embedding(ids).half() @ self.head.half()

    with tracking() as tracker:
        tracker.labels.add_model(model := Model())
        take_step(tracker, lambda: model(torch.ones(7, dtype=torch.long)).sum())
        assert shapes_of("logits", result(tracker)) == {(7, 100)}


def test_a_model_may_deep_copy_a_tensor():
    with tracking() as tracker:
        assert copy.deepcopy(torch.ones(4)).device == tracker.simulation.torch_device


def test_the_folders_whose_lines_are_named_exist():
    assert [folder for folder in NAMED_FOLDERS if not Path(folder).is_dir()] == []


@pytest.mark.slow
def test_a_scripts_process_can_import_the_tracker_before_the_cuda_shim_is_in_place():
    early = "{'transformers', 'accelerate', 'peft', 'safetensors', 'torch._dynamo', 'torch.distributed.fsdp'}"
    code = f"import sys, memfit.scripts.outcome; print(*{early} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
