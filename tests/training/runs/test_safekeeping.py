"""A run loses nobody's model, publishes no paths, notices what has changed, and gives advice that can be followed."""

import errno
import json
import os
import re
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import memfit
from memfit import InputError, MemfitError
from memfit.training.checkpoints import record
from memfit.training.logs import MetricsLog
from memfit.training.step import TrainingStep


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def logged_steps(folder="out"):
    return [json.loads(line)["step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def evaluate(model="out", *arguments, **options):
    return memfit.evaluate(model, *arguments, device="cpu", **{"quiet": True} | options)[0].metrics


def nudge(folder):
    weights = load_file(Path(folder, "model.safetensors"))
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1e-3
    save_file(weights, Path(folder, "changed"), metadata={"format": "pt"})
    Path(folder, "changed").replace(Path(folder, "model.safetensors"))


def die():
    raise SystemExit


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def base(train):
    train("first", steps=1)
    return memfit.merge("first", "pretrained")


@pytest.mark.parametrize("log", ['{"step": 1, "loss": 2.0}\n', '{"accuracy": 1}', ""])
@pytest.mark.parametrize("model", ["model.safetensors", "checkpoint-500/optimizer.pt"])
def test_resume_leaves_another_tools_folder_alone(train, here, log, model):
    (here / "out" / model).parent.mkdir(parents=True)
    (here / "out" / model).write_text("theirs")
    (here / "out" / "metrics.jsonl").write_text(log)
    before = contents("out")
    with pytest.raises(InputError, match="holds no run of memfit"):
        train(resume=True)
    assert contents("out") == before


def test_resume_leaves_another_tools_log_alone(train, here):
    (here / "out").mkdir()
    (here / "out" / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    with pytest.raises(InputError, match="holds no run of memfit"):
        train(resume=True)


def test_resume_does_not_replace_weights_that_were_saved_over_its_own(train):
    train(steps=2)
    nudge("out")
    with pytest.raises(InputError, match=r"model\.safetensors is not as this run wrote it"):
        train(resume=True)
    Path("out/model.safetensors").rename("theirs.safetensors")
    assert train(resume=True).resumed_from_step == 2


@pytest.mark.parametrize("flags", [{}, {"overwrite": True}])
@pytest.mark.parametrize("is_killed", [True, False])
def test_the_old_model_stays_until_its_replacement_has_finished(train, before_step, is_killed, flags):
    job = {"lora": 2, "seed": 1, "save_every": 2}
    train("whole", **job), train(steps=3)
    old = contents("out")
    before_step(4, die if is_killed else lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit) if is_killed else nullcontext():
        train(overwrite=True, **job)
    assert old.items() <= contents("out").items()
    assert train(resume=True, **flags, **job).resumed_from_step == (2 if is_killed else 4)
    new, whole = contents("out"), contents("whole")
    assert new.keys() == whole.keys()
    assert new[Path("adapter_model.safetensors")] == whole[Path("adapter_model.safetensors")]
    assert evaluate("out", "notes.txt") == evaluate("whole", "notes.txt")


def test_a_replacement_that_saves_nothing_leaves_no_trace(train, before_step):
    train(lora=2)
    old = contents("out")
    before_step(2, die)
    with pytest.raises(SystemExit):
        train(overwrite=True, lora=4)
    assert contents("out") == old and not Path("out/memfit-replacement").exists()


def test_a_merge_that_fails_at_any_rename_leaves_one_model_whole(train, base, monkeypatch):
    train(model="pretrained", lora=2, steps=1)
    old, new = contents(base), contents(memfit.merge("out", "expected"))
    for failing in range(100):
        shutil.rmtree("merged", ignore_errors=True)
        shutil.copytree(base, "merged")
        calls = iter(range(100))
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                real = getattr(Path, name)
                patch.setattr(
                    Path, name, lambda *a, r=real, c=calls, f=failing: (die if next(c) == f else list)() or r(*a)
                )
            try:
                memfit.merge("out", "merged", overwrite=True)
                break
            except SystemExit:
                pass
        if contents("merged") != old:
            visible = {name: content for name, content in contents("merged").items() if len(name.parts) == 1}
            assert visible in (old, new) or Path("config.json") not in visible
            with pytest.raises(InputError, match="was being moved"):
                evaluate("merged", "notes.txt")
            with pytest.raises(InputError, match="not empty"):  # Any command on the folder ends the move.
                memfit.merge("out", "merged")
            assert contents("merged") == new
    assert failing > len(new) and contents("merged") == new


def test_overwriting_spares_a_folder_named_base_that_is_the_users(train, here):
    (here / "out" / "base").mkdir(parents=True)
    (here / "out" / "base" / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="is no run's"):
        train(overwrite=True, lora=2)
    train(overwrite=True, steps=1), train(overwrite=True, steps=2)
    assert (here / "out" / "base" / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"lora": 2, "add_tokens": "<new>"}], ids=str)
@pytest.mark.slow
def test_a_run_names_no_path_and_is_used_from_anywhere(train, base, here, monkeypatch, options):
    (private := here / "alice" / "client").mkdir(parents=True)
    model, data = (Path(shutil.move(name, private)) for name in ("pretrained", "notes.txt"))
    held_out = shutil.copy(data, private / "held.txt")
    monkeypatch.setenv("HOME", str(here / "alice"))
    job = {"model": model, "data": data, "eval_data": held_out, "tokenizer": model} | options
    run = train(here / "out", steps=2, **job)
    for name, content in contents("out").items():
        assert str(here).encode() not in content and b"alice" not in content and b"client" not in content, name
    monkeypatch.chdir(here / "tiny")
    assert evaluate("../out") == pytest.approx(run.metrics)
    assert evaluate(memfit.merge("../out", "merged"), held_out, seq=32)["loss"] == pytest.approx(run.metrics["loss"])
    assert train("../out", steps=3, resume=True, **job).resumed_from_step == 2


def test_adapters_load_when_their_base_lies_apart_from_the_working_directory(train, base, here, monkeypatch):
    import peft

    job = {"model": Path(base).resolve(), "data": here / "notes.txt", "lora": 2, "steps": 1}
    monkeypatch.setenv("HOME", str(here / "alice"))
    monkeypatch.chdir("/")
    train(here / "out", **job)
    assert peft.AutoPeftModelForCausalLM.from_pretrained(here / "out").peft_config["default"].r == 2
    assert str(here) not in (here / "out" / "memfit.json").read_text()


def test_overwrite_spares_a_base_of_the_users_beside_adapters(train, base):
    shutil.copytree(base, "out/base")
    before = contents("out/base")
    for _ in range(2):
        train(model="pretrained", lora=2, steps=1, overwrite=True)
    assert contents("out/base") == before


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "tensorboard/mine.txt"])
def test_overwrite_refuses_a_file_that_only_has_the_name_of_a_runs(train, name):
    (mine := Path("out", name)).parent.mkdir(parents=True)
    mine.write_text('{"text": "mine"}\n')
    with pytest.raises(InputError, match="no part of a model"):
        train(steps=1, overwrite=True)
    assert mine.read_text() == '{"text": "mine"}\n'


def test_overwrite_spares_the_runs_own_data_and_files_named_like_weights(train):
    train(steps=1)
    Path("out/model-notes.bin").write_text("mine")
    train(steps=1, overwrite=True)
    assert Path("out/model-notes.bin").read_text() == "mine"
    shutil.copy("notes.txt", "out/checkpoint-1")
    with pytest.raises(InputError, match="which it reads"):
        train(data="out/checkpoint-1/notes.txt", steps=1, overwrite=True)


def test_evaluate_refuses_flags_that_move_the_held_out_rows(train):
    rows = [{"text": f"the card is full {n}", "other": "" if n == 0 else f"again today {n}"} for n in range(20)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(data="rows.jsonl", text_column="text", line_by_line=True, eval_share=0.25, steps=1)
    with pytest.raises(InputError, match="rows that the run trained on"):
        evaluate(text_column="other", skip_unusable=True)


def test_evaluate_notices_that_the_held_out_file_was_replaced(train):
    Path("held.txt").write_text("the card is full " * 20)
    run = train(eval_data="held.txt", steps=1)
    assert evaluate() == pytest.approx(run.metrics)
    shutil.copy("notes.txt", "held.txt")
    with pytest.raises(InputError, match="held-out data has changed"):
        evaluate()
    assert evaluate("out", "held.txt")["loss"] > 0


@pytest.mark.parametrize("name", ["generation_config.json", "checkpoint-500/trainer_state.json"])
def test_resume_replaces_no_file_that_was_put_in_the_run_since(train, name):
    train(steps=1)
    (mine := Path("out", name)).parent.mkdir(exist_ok=True)
    mine.write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not as this run wrote it"):
        train(steps=2, resume=True)
    assert mine.read_text() == '{"mine": 1}'


def test_overwrite_spares_a_model_that_is_read_through_links(train):
    train(steps=1)
    Path("links").mkdir()
    for path in Path("out").glob("*.*"):
        Path("links", path.name).symlink_to(path.resolve())
    with pytest.raises(InputError, match="--output holds"):
        train(model="links", lora=2, steps=1, overwrite=True)


def test_a_project_that_has_moved_needs_no_cache(train, base, here, tmp_path_factory, monkeypatch):
    run = train(model="pretrained", lora=2, eval_share=0.1, steps=1)
    moved = tmp_path_factory.mktemp("moved")
    for name in ("out", "pretrained", "notes.txt"):
        shutil.move(name, moved)
    monkeypatch.setenv("MEMFIT_CACHE", str(here / "empty"))
    assert evaluate(moved / "out") == pytest.approx(run.metrics)
    (moved / "notes.txt").rename("renamed.txt")
    with pytest.raises(InputError, match=r"notes.txt cannot be found. Give it with --data and --eval-share 0.1"):
        evaluate(moved / "out")
    assert evaluate(moved / "out", "renamed.txt", eval_share=0.1) == pytest.approx(run.metrics)


@pytest.mark.parametrize("change", ["other weights", "another rms_norm_eps"])
def test_a_base_that_has_changed_is_refused_and_a_copy_in_shards_is_not(train, base, change):
    job = {"lora": 2, "eval_share": 0.1}
    train(model="pretrained", steps=2, **job)
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained("copy", max_shard_size="20KB")
    if change == "other weights":
        nudge(base)
    else:
        (base / "config.json").write_text((base / "config.json").read_text().replace("1e-06", "0.1"))
    for use in (evaluate, lambda: memfit.merge("out", "merged"), lambda: train(model="pretrained", resume=True, **job)):
        with pytest.raises(InputError, match=change):
            use()
    assert not Path("merged").exists() and memfit.merge("out", "merged", base="copy").exists()
    assert train(model="copy", resume=True, **job).resumed_from_step == 2


def test_a_base_that_was_saved_with_the_run_is_checked_too(train):
    train(lora=2, steps=2)
    nudge("out/base")
    for use in (lambda: memfit.merge("out/checkpoint-2", "merged"), lambda: train(lora=2, resume=True)):
        with pytest.raises(InputError, match="other weights"):
            use()


def test_resume_takes_the_same_held_out_examples_only(train, here):
    (here / "held.txt").write_text("the card is full " * 20)
    train(eval_data="held.txt", steps=2)
    shutil.copy("held.txt", "copy.txt")
    (here / "held.txt").write_text("today again " * 20)
    for other in ("held.txt", "notes.txt", None):
        with pytest.raises(InputError, match="held-out examples differ"):
            train(eval_data=other, resume=True)
    assert [score.step for score in train(eval_data="copy.txt", resume=True).scores] == [2, 6]


def test_rows_that_were_trained_on_are_never_scored_as_held_out(train, here):
    rows = [json.dumps({"prompt": f"q{number * 37 % 50}", "completion": "a"}) + "\n" for number in range(50)]
    (here / "rows.jsonl").write_text("".join(rows))
    run = train(data="rows.jsonl", text_column="prompt", label_column="completion", eval_share=0.2, steps=1, seq=64)
    assert evaluate(seq=60, eval_batch=3) == pytest.approx(run.metrics)
    with pytest.raises(InputError, match=r"Give --eval-share 0\.2 or less"):
        evaluate(eval_share=0.5)
    (here / "rows.jsonl").write_text("".join(sorted(rows)))
    for options in ({}, {"data": "rows.jsonl", "eval_share": 0.2}):
        with pytest.raises(InputError, match="has changed since the run"):
            evaluate(**options)


@pytest.mark.parametrize("save_every", [2, 500])
def test_the_lower_rate_that_is_advised_after_a_nan_is_taken(train, before_step, monkeypatch, save_every):
    with monkeypatch.context() as patch:
        before_step(4, lambda: patch.setattr(TrainingStep, "__call__", lambda *_: torch.tensor(torch.nan)))
        with pytest.raises(MemfitError, match=r"a lower --lr, such as 0\.001") as failure:
            train(save_every=save_every, lora=2)
    resume = "--resume" in str(failure.value)
    assert resume == (save_every == 2)
    assert train(lr=0.001, lora=2, resume=resume).resumed_from_step == 2 * resume
    assert json.loads(Path("out/metrics.jsonl").read_text().splitlines()[2])["lr"] == pytest.approx(0.001 * 4 / 6)
    with pytest.raises(InputError, match=r"--lr was 0\.001 and is now 0\.0001"):
        train(lr=0.0001, lora=2, resume=True)


def test_a_checkpoint_whose_own_loss_is_nan_is_not_offered(train, before_step, monkeypatch):
    before_step(3, lambda: monkeypatch.setattr(TrainingStep, "__call__", lambda *_: torch.tensor(torch.nan)))
    with pytest.raises(MemfitError, match=r"stopped\. Start a new run, with another --output and any of: a lower --lr"):
        train(save_every=2)


def test_after_a_failed_first_save_the_run_starts_again(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemfitError, match="Make room, and start again"):
        patch.setattr("memfit.training.checkpoints.files._save_optimizer", full)
        train(lora=2)
    assert train(lora=2).steps == 6 and logged_steps() == [1, 2, 3, 4, 5, 6]


def test_a_log_that_cannot_be_written_costs_no_step_and_no_line(train, monkeypatch):
    class Cramped:
        def __init__(self, file):
            self.file, self.close, self.calls = file, file.close, 0

        def write(self, data):
            self.calls += 1
            return full() if self.calls in (3, 4) else self.file.write(data[: 20 if self.calls == 2 else None])

    start = MetricsLog.__init__
    monkeypatch.setattr(
        MetricsLog, "__init__", lambda log, *a: start(log, *a) or setattr(log, "_file", Cramped(log._file))
    )
    run = train()
    assert run.steps == 6 and logged_steps() == [1, 2, 3, 4, 5, 6] and Path("out/checkpoint-2").exists()


def test_a_failed_evaluation_keeps_the_steps_before_it(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("memfit.training.loop.evaluate", lambda *_: 1 / 0)
        train(eval_share=0.1)
    run = train(eval_share=0.1, resume=True)
    assert run.resumed_from_step == 6 and "loss" in run.metrics


def test_the_savers_that_are_advised_after_an_oom_go_on_from_the_last_step(train, before_step, monkeypatch):
    def cramped(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch, pytest.raises(MemfitError) as failure:
        before_step(4, lambda: patch.setattr(TrainingStep, "_forward", cramped))
        train(checkpointing=True)
    assert re.search(r"checkpoint-3 is whole\. Give --loss chunked, then add --resume", str(failure.value))
    assert train(checkpointing=True, loss="chunked", resume=True).resumed_from_step == 3


@pytest.mark.parametrize("options", [{"eval_share": 0.1}, {"lora": 2, "eval_data": "notes.txt"}], ids=str)
def test_a_run_of_format_2_still_resumes_evaluates_and_merges(train, base, here, monkeypatch, options):
    whole = train("whole", model="pretrained", save_every=3, **options)
    shutil.copytree("whole/checkpoint-3", "out/checkpoint-3")
    path = Path("out/checkpoint-3/memfit.json")
    new = vars(record.Record.read(path.parent))
    old = {"format": 2} | {name: new[name] for name in list(new)[: list(new).index("files") + 1]}
    del old["job"]["revision"], old["data"]["legacy_reading"], old["recipe"]["no_cudnn_attention"]
    path.write_text(json.dumps(old | {"checksum": record._checksum_of(old)}))
    assert evaluate(path.parent) == evaluate("whole/checkpoint-3")
    assert contents(memfit.merge(path.parent, "a")) == contents(memfit.merge("whole/checkpoint-3", "b"))
    run = train(model="pretrained", resume=True, **options)
    assert (run.resumed_from_step, run.metrics) == (3, whole.metrics)
