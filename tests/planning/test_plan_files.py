import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import memfit
from memfit import InputError, Plan


def test_a_plan_comes_back_as_it_was_saved(cramped_plan, plan_file):
    assert Plan.load(plan_file) == cramped_plan


def test_a_plan_of_format_1_opens():
    plan = Plan.load(Path(__file__).parent / "plan-format-1.json")
    assert (plan.job.seq, plan.global_batch, plan.recipe.offload) == (16384, 8, ("optimizer",))
    assert plan.devices[0].name == "p100" and plan.forecast.verdict == "fits"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_encoding_and_line_ends_change_nothing(cramped_plan, plan_file, encoding):
    plan_file.write_bytes(plan_file.read_text().replace("\n", "\r\n").encode(encoding))
    assert Plan.load(plan_file) == cramped_plan
    cramped_plan.save(plan_file)


def edit(file, path, value):
    fields = target = json.loads(file.read_text())
    *parents, last = [int(part) if part.isdigit() else part for part in path.split(".")]
    for part in parents:
        target = target[part]
    target[last] = value
    file.write_text(json.dumps(fields))


def test_an_edit_takes_effect(plan_file):
    edit(plan_file, "job.seq", "0.25k")
    edit(plan_file, "devices.0.memory_bytes", "1GiB")
    forecast = memfit.estimate(plan=plan_file)
    assert (forecast.seq, forecast.device.memory_bytes) == (256, 2**30)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", 2, "format: it is 2.*Upgrade"),
        ("format", "one", "format:"),
        ("recipe.batch", 0, "recipe.batch: it must be at least 1"),
        ("recipe.batch", 7, "global_batch: it is 2"),
        ("recipe.batch", None, "recipe.batch: it is missing"),
        ("recipe.tilling", True, "recipe.tilling: there is no such field.*tiling"),
        ("recipe.tiling", "yes", "recipe.tiling:"),
        ("recipe.offload", 3, "recipe.offload:"),
        ("recipe.checkpoint_blocks", "first", "recipe.checkpoint_blocks:"),
        ("recipe", {"batch": 1, "grad_accum": 2, "tiling": False, "tile_tokens": 8}, "recipe.tiling: it is false"),
        ("data", {"packing": 3}, "data.packing:"),
        ("recipe", [], "recipe: it is an object"),
        ("job.precision", "fp8", "job.precision:"),
        ("job.model", 3, "job.model:"),
        ("job.seq", [1], "job.seq:"),
        ("devices", [], "devices:"),
        ("devices.0.name", "a1000", r"devices\[0\]: 'a1000' is not in the catalogue"),
        ("devices.0.memory_bytes", -1, r"devices\[0\].memory_bytes:"),
        ("model.parameters", "many", "model.parameters:"),
        ("forecast.verdict", "sure", "forecast.verdict:"),
        ("config", 3, "config:"),
        ("job.model", "gpt2", "model.architecture: the plan is for a LlamaForCausalLM"),
        ("job.set", {"num_hidden_layers": 12}, "model.parameters:"),
    ],
)
def test_nonsense_is_refused_by_field(plan_file, path, value, message):
    edit(plan_file, path, value)
    with pytest.raises(InputError, match=message):
        memfit.estimate(plan=plan_file)


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"", "not valid JSON"), (b"[1]", "format"), (b"\x80\x04", "not JSON"), (b'{"job": 1, "job": 2}', "given twice")],
)
def test_other_files_are_refused(plan_file, text, message):
    plan_file.write_bytes(text)
    with pytest.raises(InputError, match=message):
        Plan.load(plan_file)


def test_saving_never_replaces_another_kind_of_file(cramped_plan, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="is not a plan"):
        cramped_plan.save(tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == '{"model_type": "llama"}'


@pytest.mark.parametrize(("field", "value"), [("checkpoint_blocks", "0-9"), ("attention", "windowed")])
def test_a_recipe_that_the_model_cannot_take_is_refused_by_field(plan_file, llama, field, value):
    fields = json.loads(plan_file.read_text())
    fields["recipe"] |= {"checkpointing": True, field: value}
    plan_file.write_text(json.dumps(fields))
    with pytest.raises(memfit.InputError, match=f"recipe.{field}: "):
        memfit.estimate(plan=plan_file)
    with pytest.raises(memfit.InputError, match=f"recipe.{field}: "):
        memfit.apply(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama)), plan_file)
    assert memfit.estimate(plan=plan_file, checkpoint_blocks="0-5", attention="sdpa").recipe.checkpointing


@pytest.mark.parametrize(("typed", "margin_bytes"), [("2GiB", 2**31), (0, 0)])
def test_a_plan_keeps_its_margin_only_where_one_is_set(plan_file, typed, margin_bytes):
    assert "margin_bytes" not in plan_file.read_text()
    edit(plan_file, "devices.0.margin_bytes", typed)
    Plan.load(plan_file).save(plan_file)
    assert Plan.load(plan_file).devices[0].margin_bytes == margin_bytes
