"""Plans are really run, on the CPU."""

import contextlib
import copy
import dataclasses
import json
import shlex

import peft
import pytest
import torch
import trl
from peak_memory import peak_bytes
from transformers import AutoConfig, AutoModelForCausalLM, Seq2SeqTrainingArguments

import memfit
from memfit import InputError, PlanWarning
from memfit.planning import search


def new_model(folder, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **changes)).train()


def with_recipe(plan, **changes):
    return dataclasses.replace(plan, recipe=dataclasses.replace(plan.recipe, **changes))


def test_a_plain_loop_stays_in_budget_and_learns_the_same(llama, cramped_plan, plan_file):
    rows, models = torch.randint(512, (2, 512)), []

    def loop(batch, plan=None):
        models.append(model := new_model(llama))
        if plan:
            memfit.apply(model, plan)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, eps=1e-3)
        for _ in range(2):
            for part in rows.split(batch):
                (model(input_ids=part, labels=part).loss * batch / len(rows)).backward()
            optimizer.step()
            optimizer.zero_grad()

    budget_bytes = cramped_plan.devices[0].memory_bytes
    with pytest.warns(PlanWarning, match="micro-batches of 1 of at most 512 tokens, 2 to a step"):
        assert peak_bytes(lambda: loop(1, plan_file)) <= budget_bytes < peak_bytes(lambda: loop(1))
    start = new_model(llama)
    for planned, plain, first in zip(*(model.parameters() for model in (*models, start)), strict=True):
        assert (planned - plain).norm() <= 1e-3 * (plain - first).norm()


def with_job(plan, **changes):
    return dataclasses.replace(plan, job=dataclasses.replace(plan.job, **changes))


def test_apply_says_what_it_cannot_enforce(llama, cramped_plan):
    with pytest.warns(PlanWarning, match="use adamw with .*PYTORCH_ALLOC_CONF"):
        memfit.apply(new_model(llama), with_recipe(cramped_plan, alloc_conf="expandable_segments:True"))


@pytest.fixture(scope="module")
def lora_plan(llama):
    return memfit.plan(llama, "t4", seq=64, global_batch=1, precision="bf16", lora=4, quiet=True)


@pytest.mark.filterwarnings("ignore::memfit.PlanWarning")
@pytest.mark.parametrize(
    ("dtype", "adapters", "reason"),
    [
        (torch.bfloat16, {"r": 4}, None),
        (torch.float32, {"r": 4}, "in torch.bfloat16, not torch.float32"),
        (torch.bfloat16, None, "adapters of rank 4 to q_proj, v_proj first"),
        (torch.bfloat16, {"r": 2}, "not of rank 2"),
        (torch.bfloat16, {"r": 4, "target_modules": "all-linear"}, "which trains"),
        (torch.bfloat16, {"r": 4, "modules_to_save": ["lm_head"]}, "which trains"),
        (torch.bfloat16, {"r": 4, "lora_dropout": 0.1}, "lora_dropout=0"),
        (torch.bfloat16, {"r": 4, "use_dora": True}, "one plain LoRA"),
    ],
)
def test_apply_takes_only_the_plans_dtype_and_adapters(llama, lora_plan, dtype, adapters, reason):
    bare = new_model(llama).to(dtype)
    model = peft.get_peft_model(bare, peft.LoraConfig(**adapters)) if adapters else bare
    with pytest.raises(InputError, match=reason) if reason else contextlib.nullcontext():
        memfit.apply(model, lora_plan)
    assert bare.config.use_cache == bool(reason)


def test_apply_refuses_adapters_or_quantization_that_differ_the_other_way(llama, cramped_plan, lora_plan):
    model = peft.get_peft_model(new_model(llama), peft.LoraConfig(r=4))
    with pytest.raises(InputError, match="without adapters"):
        memfit.apply(model, cramped_plan)
    with pytest.raises(InputError, match="load the model in nf4"):
        memfit.apply(model, with_job(lora_plan, quantize="nf4"))


def test_apply_takes_only_the_plans_optimizer(llama, cramped_plan):
    model = new_model(llama)
    with pytest.raises(InputError, match="use adamw, not SGD"):
        memfit.apply(model, cramped_plan, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(InputError, match="without amsgrad"):
        memfit.apply(model, cramped_plan, optimizer=torch.optim.AdamW(model.parameters(), amsgrad=True))
    with pytest.raises(InputError, match="as optimizer="):
        memfit.apply(model, with_recipe(cramped_plan, offload="optimizer"))


@pytest.mark.filterwarnings("ignore::memfit.PlanWarning")
def test_apply_gives_the_optimizer_the_plans_implementation(llama, cramped_plan):
    def run(plan):
        model, ids = new_model(llama), torch.arange(16)[None]
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=True)
        for _ in range(2):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if plan:
                memfit.apply(model, plan, optimizer=optimizer)
        assert bool(optimizer.param_groups[0]["fused"]) == bool(plan)
        return list(model.parameters())

    torch.testing.assert_close(run(with_recipe(cramped_plan, optimizer_impl="fused")), run(None))


def test_a_plan_keeps_how_its_data_was_read(llama, tmp_path):
    (tmp_path / "lines.txt").write_text("the card is full again\n" * 40)
    reading = {"data": tmp_path / "lines.txt", "tokenizer": "bytes", "line_by_line": True}
    memfit.plan(llama, "cpu", seq=64, global_batch=1, quiet=True, **reading).save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["data"] == {"tokenizer": "bytes", "line_by_line": True}
    (tmp_path / "lines.txt").write_text("full\n" * 40)
    assert memfit.estimate(plan=tmp_path / "plan.json", data=tmp_path / "lines.txt").seq < 8


def test_another_model_is_refused_and_left_untouched(llama, cramped_plan):
    model = new_model(llama, num_hidden_layers=3)
    with pytest.raises(InputError, match=r"model\.parameters"):
        memfit.apply(model, cramped_plan)
    assert model.config.use_cache and "forward" not in vars(model)


@pytest.mark.filterwarnings("ignore::memfit.PlanWarning")
def test_flash_drops_only_a_mask_that_changes_nothing(llama, cramped_plan):
    plain = new_model(llama)
    model = memfit.apply(copy.deepcopy(plain), with_recipe(cramped_plan, attention="flash"))
    ids, mask = torch.randint(512, (2, 16)), (torch.arange(16) < torch.tensor([[16], [9]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    with pytest.raises(InputError, match="Pad on the right"):
        model(**batch | {"attention_mask": mask.flip(1)})
    memfit.remove(model)(**batch | {"attention_mask": mask.flip(1)})


def test_training_arguments_match_the_plan(cramped_plan, tmp_path):
    arguments = memfit.training_arguments(cramped_plan, output_dir=tmp_path, learning_rate=0.5)
    assert (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == (1, 2)
    wider = memfit.training_arguments(with_recipe(cramped_plan, batch=2, grad_accum=1), arguments)
    assert (wider.per_device_train_batch_size, wider.learning_rate) == (2, 0.5)
    other = type(arguments)(tmp_path, use_cpu=True, per_device_train_batch_size=16, max_grad_norm=0.3)
    with pytest.raises(InputError, match=r"global batch of 16.*max_grad_norm=0\.3"):
        memfit.training_arguments(cramped_plan, other)
    with pytest.raises(InputError, match="needs per_device_train_batch_size=1"):
        memfit.training_arguments(cramped_plan, per_device_train_batch_size=4)


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_plan_replaces_trls_defaults(cramped_plan, tmp_path, made, precision):
    start = trl.SFTConfig(tmp_path, use_cpu=True) if made else trl.SFTConfig
    arguments = memfit.training_arguments(with_job(cramped_plan, seq=8192, precision=precision), start)
    assert (arguments.max_length, arguments.bf16, arguments.gradient_checkpointing) == (8192, False, False)
    assert not getattr(arguments, "activation_checkpointing", False)


def test_a_length_that_the_user_chose_is_kept_or_refused(cramped_plan):
    copied = memfit.training_arguments(with_job(cramped_plan, seq=4096)).to_dict()  # As SFTTrainer copies plain ones.
    assert trl.SFTConfig(**copied).max_length == 4096
    assert memfit.training_arguments(cramped_plan, trl.SFTConfig, max_length=100).max_length == 100
    with pytest.warns(PlanWarning, match="Longer sequences will be truncated"):
        assert memfit.training_arguments(cramped_plan, trl.SFTConfig).max_length == 512
    for length in (2048, None):
        with pytest.raises(InputError, match="longer sequences than the plan's 512"):
            memfit.training_arguments(cramped_plan, trl.SFTConfig(use_cpu=True, max_length=length))
    with pytest.raises(InputError, match="--seq 1152"):
        memfit.training_arguments(with_job(cramped_plan, seq=1100), trl.SFTConfig, pad_to_multiple_of=128)
    with pytest.raises(InputError, match="needs gradient_checkpointing=False"):
        memfit.training_arguments(cramped_plan, trl.SFTConfig, gradient_checkpointing=True)
    with pytest.raises(InputError, match="DPOConfig's trainer runs pairs"):
        memfit.training_arguments(cramped_plan, trl.DPOConfig)


def test_other_classes_get_the_plans_lengths_too(cramped_plan):
    @dataclasses.dataclass
    class Own(Seq2SeqTrainingArguments):
        model_max_length: int = 128

    arguments = memfit.training_arguments(with_job(cramped_plan, eval_generate=40, eval_beams=2), Own)
    assert (arguments.model_max_length, arguments.generation_max_length, arguments.generation_num_beams) == (512, 40, 2)


@pytest.mark.parametrize("plans_itself", [False, True])
@pytest.mark.slow
def test_train_runs_a_plan(run, llama, cramped_plan, plan_file, tmp_path, plans_itself):
    (tmp_path / "notes.txt").write_text("the card is full again\n" * 400)
    budget_bytes = cramped_plan.devices[0].memory_bytes
    by_itself = [llama, "--seq", 512, "--global-batch", 2, "--device", "cpu", "--memory", budget_bytes]
    files = ["--data", tmp_path / "notes.txt", "--output", tmp_path / "out", "--tokenizer", "bytes", "--from-scratch"]
    status, out, err = run(
        "train", *(by_itself if plans_itself else ["--plan", plan_file]), *files, "--steps", 2, "--json"
    )
    assert status == 0, err
    summary = json.loads(out)
    assert (summary["recipe"]["batch"] * summary["recipe"]["grad_accum"], summary["steps"]) == (2, 2)
    assert summary["predicted"]["verdict"] == "fits" and summary["predicted"]["device"]["memory_bytes"] == budget_bytes


@pytest.mark.slow
def test_measure_confirms_a_plan(run, cramped_plan, plan_file):
    status, out, _ = run("measure", "--plan", plan_file, "--json")
    (result,) = json.loads(out)["results"]
    assert (
        status == 0 and result["peak_allocated_bytes"] <= cramped_plan.devices[0].memory_bytes == result["memory_bytes"]
    )


def test_another_batch_keeps_the_plans_global_batch(plan_file):
    assert memfit.estimate(plan=plan_file, batch=2).recipe.grad_accum == 1
    with pytest.raises(InputError, match="does not divide"):
        memfit.estimate(plan=plan_file, batch=3)


@pytest.mark.slow
def test_the_command_that_estimate_prints_finds_a_plan(run, llama, tmp_path):
    status, out, _ = run("estimate", llama, "--device", "cpu", "--memory", "30MiB", "--seq", 256, "--batch", 8)
    assert status == 1
    status, out, _ = run(*shlex.split(out.splitlines()[-1])[1:], "--json", "-o", tmp_path / "plan.json")
    winner = json.loads(out)["results"][0]
    assert status == 0 and winner["fits"] and winner["batch"] * winner["recipe"]["grad_accum"] == 8
    assert memfit.Plan.load(tmp_path / "plan.json").recipe.batch == winner["batch"]


@pytest.mark.slow
def test_when_nothing_fits_it_shows_the_least_and_what_would_help(run, llama, tmp_path):
    status, out, _ = run(
        "plan", llama, "--device", "cpu", "--memory", "5MiB", "--seq", 256, "-o", tmp_path / "plan.json"
    )
    assert status == 1 and out.startswith("No recipe fits") and not (tmp_path / "plan.json").exists()
    assert "optimizer state" in out and "What would change the answer" in out
    assert any("--lora 16" in line and "fits" in line for line in out.splitlines())


@pytest.mark.parametrize(("finished", "shown"), [(0, "no full simulation has confirmed"), (1, "The above is the best")])
def test_ctrl_c_prints_the_best_so_far(run, llama, monkeypatch, finished, shown):
    confirm, calls = search.Search.confirm, iter(range(99))

    def interrupted(*arguments):
        if next(calls) == finished:
            raise KeyboardInterrupt
        return confirm(*arguments)

    monkeypatch.setattr(search.Search, "confirm", interrupted)
    status, out, err = run("plan", llama, "--device", "t4", "--seq", 64, "--global-batch", 2)
    assert status == 130 and shown in err and "--batch" in out + err
