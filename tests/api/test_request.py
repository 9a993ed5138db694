import pytest

import memfit
from memfit.api import request
from memfit.api.request import Request, Sweep
from memfit.core.plan import Plan


@pytest.mark.parametrize("options", [{"batch": "2,4"}, {"batch": [2]}, {"seq": "1k,2k"}, {"attention": "eager,sdpa"}])
def test_a_verb_for_one_job_refuses_a_list(options):
    with pytest.raises(memfit.InputError, match=f"--{next(iter(options))} takes one value"):
        Request.read("gpt2", options)


@pytest.mark.parametrize("read", [Request.read, Sweep.read])
@pytest.mark.parametrize("name", ["batch", "seq"])
def test_a_thousands_comma_is_refused_alike_everywhere(read, name):
    with pytest.raises(memfit.InputError, match=rf"--{name}: .* Write 2048, not 2,048"):
        read("gpt2", {name: "2,048"})


def test_small_batches_beside_large_ones_are_two():
    assert [each.recipe.batch for each in Sweep.read("gpt2", {"batch": "4,128"}).requests] == [4, 128]


@pytest.mark.parametrize("batch", [4, " 4 ", "4,", [4], {4}, range(4, 5)])
def test_one_batch_reads_however_it_is_given(batch):
    assert [each.recipe.batch for each in Sweep.read("gpt2", {"batch": batch}).requests] == [4]


def test_an_empty_list_is_refused():
    with pytest.raises(memfit.InputError, match="--batch"):
        Sweep.read("gpt2", {"batch": []})


def test_a_sweep_finds_its_model_once_and_reads_its_data_once_for_each_length(model_folder, monkeypatch):
    found, sized, find = [], [], request.find_model
    monkeypatch.setattr(request, "find_model", lambda *names: found.append(names) or find(*names))
    monkeypatch.setattr(request, "call_simulator", lambda _, data, job, source: sized.append(job.seq) or (job, ("",)))
    sweep = Sweep.read(model_folder(), {"seq": "16,32", "batch": "1,2", "data": "notes.txt"})
    jobs = [(each.job.seq, each.recipe.batch) for each in sweep.sized_by_data() if each.notes]
    assert jobs == [(16, 1), (16, 2), (32, 1), (32, 2)] and len(found) == 1 and sized == [16, 32]


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"parallel": "Pipeline"}, {"parallel": "pipeline"}),
        ({"schedule": " ASYNC"}, {"schedule": "async"}),
        ({"schedule": "Interleaved"}, {"schedule": "interleaved"}),
        ({"devices": "1.0"}, {"devices": 1}),
    ],
)
def test_flags_override_a_plan_however_they_are_typed(monkeypatch, typed, plain):
    monkeypatch.setattr(request, "call_simulator", lambda *_: None)
    recipe = memfit.Recipe(devices=2, schedule="async", staleness="stash", partitioner="memory")
    plan = Plan(memfit.Job("gpt2"), recipe, devices=(), model=None, forecast=None)
    assert Request.read(plan, typed).recipe == Request.read(plan, plain).recipe
