"""A hub model is read at one commit, which plans and checkpoints keep. The hub here is its client's cache, offline."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import memfit
from memfit.api.request import Request
from memfit.models.sources import find_model

MODEL, OLD, NEW = "lab/tiny", "a" * 40, "b" * 40


@pytest.fixture
def branch(train, here, monkeypatch):
    """Points a branch at a commit. The commits differ in their config, weights and tokenizer."""
    repository = here / "hub" / "models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    for commit, options in ((OLD, {}), (NEW, {"add_tokens": "card", "seed": 1})):
        train(commit[0], steps=1, **options)
        shutil.copytree(memfit.merge(commit[0], f"{commit[0]}-model"), repository / "snapshots" / commit)
    for name, value in (("HF_HUB_CACHE", str(here / "hub")), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return lambda name, commit: (repository / "refs" / name).write_text(commit)


def test_the_config_tokenizer_and_weights_are_those_of_the_revision(train, branch):
    branch("main", NEW), branch("v1", OLD)
    run = train(model=MODEL, revision="v1", tokenizer=None, steps=1, lr=0)
    assert run.job.revision == OLD == json.loads(Path("out/memfit.json").read_text())["job"]["revision"]
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("out", "a"))
    torch.testing.assert_close(ours, theirs)
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == 256


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_run_stays_with_its_commit_when_the_branch_moves(train, branch, revision):
    job = {"model": MODEL, "tokenizer": None, "lora": 2, "eval_share": 0.1}
    branch("main", OLD)
    train(steps=2, revision=revision, **job)
    branch("main", NEW)
    with pytest.raises(memfit.InputError, match=f"at --revision {OLD}.*other weights"):
        train(resume=True, revision=NEW, **job)
    run = train(resume=True, revision=revision, **job)
    adapters = json.loads(Path("out/adapter_config.json").read_text())
    assert (run.resumed_from_step, adapters["base_model_name_or_path"], adapters["revision"]) == (2, MODEL, OLD)
    for model, data in (("out", {}), (memfit.merge("out", "merged"), {"data": "notes.txt", "eval_share": 0.1})):
        [score] = memfit.evaluate(model, device="cpu", seq=32, quiet=True, **data)
        assert score.metrics["loss"] == pytest.approx(run.metrics["loss"])


@pytest.mark.slow
def test_a_plan_stays_with_its_commit(branch):
    branch("main", OLD)
    memfit.plan(MODEL, "t4", global_batch=1, seq=16).save("plan.json")
    branch("main", NEW)
    assert json.loads(Path("plan.json").read_text())["job"]["revision"] == OLD
    assert Request.read(None, {"plan": "plan.json"}).source.commit == OLD
    assert Request.read(None, {"plan": "plan.json", "revision": "main"}).job.revision == NEW
    assert Request.read("a", {"plan": "plan.json"}).job.revision is None


@pytest.mark.parametrize("name", ["tiny", "byte-lm"])
def test_only_a_hub_model_has_revisions(here, name):
    with pytest.raises(memfit.InputError, match="--revision is for a model on the hub"):
        find_model(name, "v1")
