"""Hand-written loops: when they are stopped, and what is found in them."""

import re
import sys

import pytest
from forked_scripts import forked_scripts  # noqa: F401
from scripting import EXAMPLES, line_of, run_command, run_script

from memfit.core.units import GIB, MIB

MODEL = """
    import itertools, json, torch
    from torch import nn
    from torch.utils.data import DataLoader

    model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        output = model(batch.cuda())
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.detach()
"""
STATE_BYTES = 2 * 4 * (65 * 4096 + 4097 * 4096)
SMALL_CARD = "--device t4 --memory 2GiB"


def test_an_endless_loop_is_stopped_and_its_peak_is_what_it_would_read(tmp_path):
    loop = """
        try:
            while True:
                step(torch.randn(512, 64))
                print(json.dumps({"peak": torch.cuda.max_memory_allocated()}))
        finally:
            print("cleaning up")
    """
    run = run_script(tmp_path, MODEL, loop)
    assert (run.status, run.script["ending"], run.script["optimizer_steps"]) == (0, "settled", 5)
    assert run.result["peak_allocated_bytes"] == pytest.approx(run.printed()["peak"], rel=0.005)
    assert (run.result["batch"], run.script["leaks"], run.result["warnings"]) == (512, [], [])
    assert run.result["bytes_by_kind"]["optimizer_state"] == pytest.approx(STATE_BYTES, rel=0.01)
    assert run.result["peak_site"]["script_line"].startswith(line_of(tmp_path, "optimizer.step()"))
    assert "cleaning up" not in run.output


LATE_LARGE_BATCH = """
    for size in [8] * 8 + [200_000]:
        step(torch.randn(size, 64))
        print("stepped")
"""


@pytest.mark.slow
def test_a_step_limit_runs_exactly_those_steps(tmp_path):
    run = run_script(tmp_path, MODEL, LATE_LARGE_BATCH, flags=f"{SMALL_CARD} --steps 2")
    assert (run.status, run.script["ending"], run.output.count("stepped")) == (0, "step-limit", 2)


def test_a_script_that_does_not_fit_gets_pytorchs_error_at_its_line(tmp_path):
    run = run_script(tmp_path, MODEL, LATE_LARGE_BATCH, flags=f"{SMALL_CARD} --steps all")
    assert (run.status, run.result["verdict"], run.script["caught_out_of_memory"]) == (1, "does-not-fit", 0)
    assert "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.05 GiB. GPU 0 has a total " in run.output
    assert "output = model(batch.cuda())" in run.output and "memfit" not in run.output.replace(str(tmp_path), "")
    failure = run.result["out_of_memory"]
    assert (failure["site"]["step"], failure["requested_bytes"]) == (9, 200_000 * 4096 * 4)
    assert failure["site"]["script_line"].startswith(line_of(tmp_path, "output = model"))


@pytest.mark.slow
def test_a_script_that_catches_the_error_goes_on(tmp_path):
    loop = """
        size = 2**17
        for _ in range(20):
            try:
                step(torch.randn(size, 64))
            except torch.cuda.OutOfMemoryError:
                optimizer.zero_grad()
                size //= 2
    """
    run = run_script(tmp_path, MODEL, loop, flags=SMALL_CARD)
    assert (run.status, run.result["verdict"], run.result["batch"]) == (3, "tight", 2**14)
    assert run.script["caught_out_of_memory"] == 3
    assert [size for size, peak in run.script["peak_by_batch"].items() if peak] == [str(2**14)]


def test_swallowing_every_error_is_not_fitting(tmp_path):
    loop = """
        while True:
            try:
                step(torch.empty(2**17, 64))
            except RuntimeError:
                continue
    """
    run = run_script(tmp_path, MODEL, loop, flags=SMALL_CARD)
    assert (run.status, run.result["verdict"]) == (1, "does-not-fit")


LEAKING = """
    kept = []
    for _ in range(1000):
        kept.append(step(torch.randn(2048, 64)))
"""


@pytest.mark.slow
def test_a_leak_is_named_with_the_step_at_which_the_card_fills(tmp_path):
    run = run_script(tmp_path, MODEL, LEAKING, flags=SMALL_CARD)
    (leak,) = run.script["leaks"]
    assert leak["line"].startswith(line_of(tmp_path, "output = model")) and leak["bytes_each"] == 32 * MIB
    assert run.result["verdict"] != "fits"
    whole = run_script(tmp_path, MODEL, LEAKING, flags=f"{SMALL_CARD} --steps all")
    assert 0 <= leak["fills_at"] - whole.result["out_of_memory"]["site"]["step"] <= 3


def test_a_kept_loss_and_a_growing_tensor_are_both_leaks(tmp_path):
    loop = """
        from memfit.scripts.watching import pacing
        pacing._SPARE_ALLOCATIONS = 2000  # How long it waits to see whether they level off.
        losses, joined = [], torch.empty(0, 4096, device="cuda")
        while True:
            output = step(torch.randn(64, 64))
            losses.append(output.sum())
            joined = torch.cat([joined, output])
    """
    leaks = run_script(tmp_path, MODEL, loop).script["leaks"]
    assert [leak["bytes_each"] for leak in leaks] == [MIB, 512]
    assert leaks[0]["line"].startswith(line_of(tmp_path, "torch.cat"))
    assert leaks[1]["line"].startswith(line_of(tmp_path, "losses.append"))


VARIED = """
    rows = [torch.ones(20 + index % 7, 64) for index in range(3000)]
    rows[2500] = torch.ones(6000, 64)
    loader = DataLoader(rows, batch_size=8, shuffle={shuffle}, generator=torch.Generator().manual_seed(0),
                        collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True))
    for batch in loader:
        step(batch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_longest_batch_decides(tmp_path, shuffle):
    run = run_script(tmp_path, MODEL, VARIED.format(shuffle=shuffle), flags=SMALL_CARD)
    longest = run.script["longest_batch"]
    assert (run.result["verdict"], longest["shape"]) == ("does-not-fit", [8, 6000, 64])
    assert longest["usual_peak_allocated_bytes"] < GIB / 2 and longest["peak_allocated_bytes"] > 2 * GIB


def test_long_text_beside_a_vector_of_labels_is_found(tmp_path):
    loop = """
        rows = [{"text": "word " * (6000 if index == 2500 else 20), "labels": torch.ones(4)} for index in range(3000)]
        for batch in DataLoader(rows, batch_size=8):
            step(torch.ones(8, max(len(text.split()) for text in batch["text"]), 64))
    """
    run = run_script(tmp_path, MODEL, loop, flags=SMALL_CARD)
    assert (run.result["verdict"], run.script["longest_batch"]["shape"]) == ("does-not-fit", [8, 6000, 64])


@pytest.mark.slow
def test_a_short_loop_is_run_whole(tmp_path):
    run = run_script(tmp_path, MODEL, "for index in range(12): step(torch.ones(8, 20 + 980 * (index == 9), 64))")
    assert (run.result["verdict"], run.result["seq"], run.script["optimizer_steps"]) == ("fits", 1000, 12)


def test_a_refused_request_for_logits_is_named_so(tmp_path):
    script = """
        import torch
        model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(50_000, 8), "head": torch.nn.Linear(8, 50_000)})
        model.forward = lambda ids: model.head(model.embed(ids))
        model.cuda()(torch.zeros(64, 4096, dtype=torch.long, device="cuda"))
    """
    assert run_script(tmp_path, script).result["bytes_by_kind"]["logits"] >= 64 * 4096 * 50_000 * 4


EVALUATING = """
    training = DataLoader(torch.utils.data.TensorDataset(torch.ones(100_000, 64)), batch_size=8)
    validation = DataLoader(torch.utils.data.TensorDataset(torch.ones({examples}, 64)), batch_size={batch})
    for epoch in range(3):
        for (batch,) in training:
            step(batch)
    model.eval()
    with torch.no_grad():
        outputs = [model(batch.cuda()){reduce} for (batch,) in validation]
"""


def test_an_evaluation_hours_away_is_reached(tmp_path):
    run = run_script(tmp_path, MODEL, EVALUATING.format(examples=200_000, batch=16384, reduce=".mean()"))
    assert (run.script["ending"], run.script["evaluated"], run.script["leaks"]) == ("settled", True, [])
    assert run.result["peak_site"]["phase"] == "evaluation" and run.script["optimizer_steps"] < 10


@pytest.mark.slow
def test_outputs_that_pile_up_in_evaluation_are_a_leak(tmp_path):
    run = run_script(tmp_path, MODEL, EVALUATING.format(examples=200_000, batch=1024, reduce=""), flags=SMALL_CARD)
    (pile,) = run.script["leaks"]
    assert (run.result["verdict"], pile["unit"], pile["bytes_each"]) == ("does-not-fit", "evaluation batch", 16 * MIB)
    assert pile["line"].startswith(line_of(tmp_path, "outputs = "))


@pytest.mark.slow
def test_the_state_of_an_optimizer_that_never_steps_is_shown_apart(tmp_path):
    run = run_script(tmp_path, MODEL, "model(torch.ones(8, 64).cuda()).sum().backward()")
    assert (run.status, run.script["ending"], run.script["unstepped_state_bytes"]) == (0, "finished", STATE_BYTES)
    assert run.result["bytes_by_kind"]["optimizer_state"] == 0


@pytest.mark.slow
def test_the_example_runs_to_its_evaluation_and_saves_nothing(tmp_path):
    run = run_command(tmp_path, sys.executable, EXAMPLES / "plain_loop.py", "--layers", 1, "--width", 64)
    assert (run.status, run.script["evaluated"], run.script["withheld"]) == (0, True, ["torch.save to tagger.pt"])
    assert re.search(r"epoch 0: loss", run.output) and not list(tmp_path.iterdir())


def test_a_later_optimizers_state_is_known_for_what_it_is(tmp_path):
    loops = """
        for rows in (8, 8192):
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(3):
                step(torch.randn(rows, 64))
    """
    run = run_script(tmp_path, MODEL, loops, flags="--device t4 --steps all")
    assert run.result["bytes_by_kind"]["optimizer_state"] == pytest.approx(STATE_BYTES, rel=0.01)


def test_pinned_memory_that_a_script_offloads_to_is_still_there_when_it_saves(tmp_path):
    loop = """
        output = step(torch.randn(4096, 64))
        torch.empty(output.shape, pin_memory=True).copy_(output)
        torch.save(model.state_dict(), "model.pt")
    """
    host = run_script(tmp_path, MODEL, loop).result["host_bytes_by_stage"]
    assert (host["offload"], host["save"]) == (64 * MIB, 128 * MIB)
