"""`fits` is a promise: it takes the margin, which follows the evidence, and no doubt."""

import dataclasses
import json
import pickle

import pytest
from grids import slow_except

import memfit
from memfit.core import hardware
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.catalogue import find_device
from memfit.core.forecast import Finding
from memfit.core.trace import Allocation, Site, Trace
from memfit.core.units import GIB, MIB
from memfit.estimation.forecast import judge, with_findings

MORE = Finding("more", "It may need more.", "no-verdict")
LESS = Finding("less", "It may need less.", "no-verdict", overstates=True)
WIDER = Finding("wider", "It is unchecked.", "wider-margin", 2 * GIB)
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def verdict_of(size_gib, *findings, margin=None):
    trace = Trace((Allocation(int(size_gib * GIB), "weights", Site(0, "load", "", "")),), ((0,), ()))
    return judge(trace, find_device("t4", margin=margin), AllocatorSettings(), findings).verdict


def codes(forecast):
    return {finding.code: finding for finding in forecast.findings}


@pytest.mark.parametrize(
    ("size_gib", "findings", "verdict"),
    [
        (13, [], "fits"),
        (14, [], "tight"),
        (15, [], "does-not-fit"),
        (13, [WIDER], "tight"),
        (11, [WIDER], "fits"),
        (1, [MORE], "unknown"),
        (14, [MORE], "unknown"),
        (15, [MORE], "does-not-fit"),
        (1, [LESS], "fits"),
        (15, [LESS], "unknown"),
        (15, [MORE, LESS], "unknown"),
    ],
)
def test_the_verdict_follows_the_trace_and_the_findings(size_gib, findings, verdict):
    assert verdict_of(size_gib, *findings) == verdict


def test_a_margin_of_the_users_replaces_ours_and_settles_no_doubt():
    assert verdict_of(14, WIDER, margin=0) == "fits"
    assert verdict_of(8, margin="50%") == "tight"
    assert verdict_of(1, MORE, margin=0) == "unknown"


def test_what_is_known_beyond_the_trace_overrules_any_margin_but_not_a_full_host(model_folder):
    forecast = memfit.estimate(model_folder(), "t4", margin=0)
    assert with_findings(forecast, [], at_best="does-not-fit").verdict == "does-not-fit"
    assert with_findings(forecast, [MORE], at_best="tight").verdict == "unknown"
    assert with_findings(forecast, [MORE], at_best="does-not-fit").verdict == "does-not-fit"
    assert with_findings(memfit.estimate(model_folder(), "t4", host_memory="1KiB"), [LESS]).verdict == "does-not-fit"


@pytest.mark.parametrize(("margin", "size_bytes"), [("1GiB", GIB), ("25 %", 2 * GIB), ("0", 0), ("0%", 0), (GIB, GIB)])
def test_margins_as_people_type_them(margin, size_bytes):
    assert find_device("t4", "8GiB", margin=margin).margin_bytes == size_bytes


@pytest.mark.parametrize("margin", ["5", "0.05", "-1%", "100%", "9GiB", "lots", "", True])
def test_an_unclear_margin_is_refused(margin):
    with pytest.raises(memfit.InputError, match="--margin"):
        find_device("t4", "8GiB", margin=margin)


def test_tight_is_not_fits(run, model_folder):
    job = model_folder(), "--device", "t4", "--padding", "padded", "--json"
    results = {}
    for margin in ("1%", "99%"):
        status, out, _ = run("estimate", *job, "--margin", margin)
        (result,) = json.loads(out)["results"]
        results[margin] = status, result["verdict"], result["fits"], result["findings"]
    assert results == {"1%": (0, "fits", True, []), "99%": (3, "tight", False, [])}


@pytest.mark.slow
def test_a_sweep_does_not_call_a_tight_size_the_largest_that_fits(run, model_folder):
    small, large = memfit.estimate(model_folder(), "t4", batch=[1, 64])
    margin = f"{(small.headroom_bytes + large.headroom_bytes) // 2}B"
    status, out, _ = run("estimate", model_folder(), "--device", "t4", "--batch", "1,64", "--margin", margin)
    assert status == 0 and "is 1." in out and "Batch 64 is tight" in out
    status, out, _ = run("estimate", model_folder(), "--device", "t4", "--batch", "64,65", "--margin", margin)
    assert status == 3 and "None of these batches is sure to fit" in out


@pytest.mark.parametrize(
    ("card", "options", "code"),
    [
        ("mi300x", {}, "rocm"),
        ("l4", {}, "estimated-memory"),
        ("v100-16gb", {}, "estimated-context"),
        (None, {"memory": "24GiB"}, "estimated-kernels"),
        ("a100-40gb", {"devices": 2}, "nccl"),
        ("h200", {"precision": "bf16"}, "cudnn-attention"),
    ],
)
def test_an_unchecked_path_widens_the_margin(model_folder, card, options, code):
    forecast = memfit.estimate(model_folder(), card, **options)
    assert codes(forecast)[code].effect == "wider-margin" and codes(forecast)[code].margin_bytes > 0
    widening_bytes = sum(finding.margin_bytes for finding in forecast.findings)
    assert forecast.margin_bytes == int(0.05 * forecast.device.memory_bytes) + widening_bytes


def test_a_convolution_is_in_doubt_by_its_workspace():
    forecast = memfit.estimate("vit-base", "t4", batch=2, set={"num_hidden_layers": 1})
    image, weight, output = 2 * 3 * 224 * 224, 768 * 3 * 16 * 16, 2 * 768 * 14 * 14
    assert codes(forecast)["convolution-workspace"].margin_bytes == 4 * (image + weight + output)


@pytest.mark.parametrize(
    ("card", "precision", "fields"), [("t4", "fp16", {}), ("rtx-4090", "bf16", {"head_dim": 224})], ids=["old", "wide"]
)
def test_with_no_padding_given_the_worse_batch_counts(model_folder, card, precision, fields):
    job = {"batch": 32, "seq": 8192, "precision": precision, "set": {"num_hidden_layers": 1}}
    model = model_folder(max_position_embeddings=8192, **fields)
    padded, unpadded = (memfit.estimate(model, card, padding=padding, **job) for padding in ("padded", "none"))
    forecast = memfit.estimate(model, card, **job)
    assert (padded.verdict, unpadded.verdict, forecast.verdict) == ("fits", "does-not-fit", "does-not-fit")
    assert forecast.peak_allocated_bytes == unpadded.peak_allocated_bytes and "unpadded-batch" in codes(forecast)


@pytest.fixture
def vision_language(tmp_path):
    text = VISION | {"vocab_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"vision_config": VISION | {"image_size": 224, "patch_size": 14}})
    )
    return tmp_path


def test_a_vision_language_model_is_not_sized_as_text_alone(run, vision_language):
    status, out, _ = run("estimate", vision_language, "--device", "t4")
    assert status == 3 and out.startswith("Unknown whether it fits") and "--task causal-lm" in " ".join(out.split())
    assert memfit.estimate(vision_language, "t4", task="causal-lm").fits
    assert memfit.estimate(vision_language, "t4", batch=64, seq=32768).verdict == "does-not-fit"


@pytest.mark.slow
@pytest.mark.parametrize("goal", [["--global-batch", 2], ["--maximize", "batch", "--global-batch", 2]])
def test_nor_is_it_planned_as_text_alone(run, vision_language, goal):
    plan = vision_language / "plan.json"
    status, out, _ = run("plan", vision_language, "--device", "t4", *goal, "-o", plan)
    assert status == 3 and "No recipe is known to fit" in out and not plan.exists()


@pytest.mark.parametrize(
    ("config", "code", "verdict"),
    [
        (
            {"model_type": "clip", "architectures": ["CLIPModel"], "vision_config": VISION},
            "multimodal-inputs",
            "unknown",
        ),
        (
            {"model_type": "beit", "architectures": ["BeitForSemanticSegmentation"], **VISION},
            "stand-in-head",
            "unknown",
        ),
        ({"model_type": "bert", "architectures": ["BertForMultipleChoice"], **VISION}, "stand-in-head", "unknown"),
        ({"model_type": "bert", "architectures": ["BertForTokenClassification"], **VISION}, "stand-in-head", "fits"),
    ],
)
def test_a_head_that_stands_in_for_a_larger_one_gives_no_verdict(tmp_path, config, code, verdict):
    (tmp_path / "config.json").write_text(json.dumps(config))
    forecast = memfit.estimate(tmp_path, "t4")
    assert forecast.verdict == verdict and code in codes(forecast)
    assert pickle.loads(pickle.dumps(forecast)).findings == forecast.findings


@pytest.mark.slow
def test_a_plan_for_a_trainer_with_its_own_loss_is_not_vouched_for_without_the_trainer(model_folder, tmp_path):
    plan = memfit.plan(model_folder(), "t4", seq=16, global_batch=1, quiet=True)
    dataclasses.replace(plan, peculiarity="SFTTrainer has its own loss").save(tmp_path / "plan.json")
    forecast = memfit.estimate(plan=tmp_path / "plan.json")
    assert memfit.estimate(plan).fits and forecast.verdict == "unknown"
    assert codes(forecast)["trainer-not-simulated"].text.startswith("SFTTrainer has its own loss")


@pytest.mark.parametrize("optimizer", slow_except(["adamw"], ["adamw", "adam", "sgd", "adafactor", "adamw-8bit"]))
@pytest.mark.parametrize(
    "saver",
    [{}, {"offload": "optimizer"}, {"step_in_backward": True, "max_grad_norm": 0}],
    ids=["plain", "offload", "in-backward"],
)
def test_resuming_needs_what_a_fresh_start_does(model_folder, optimizer, saver):
    job = {"batch": 1, "seq": 16, "optimizer": optimizer, "padding": "padded", **saver}
    model = model_folder(hidden_size=1024, intermediate_size=4096, num_hidden_layers=2)
    fresh, resumed = (memfit.estimate(model, "rtx-4090", resume=resume, **job) for resume in (False, True))
    assert resumed.peak_allocated_bytes == pytest.approx(fresh.peak_allocated_bytes, rel=0.02)
    assert resumed.host_bytes_by_stage.get("offload", 0) == pytest.approx(
        fresh.host_bytes_by_stage.get("offload", 0), abs=MIB
    )


def test_on_the_cpu_the_8_bit_optimizers_copy_of_its_checkpoint_counts(model_folder):
    model = model_folder(vocab_size=32768)  # An embedding's state stays in 32 bits.
    forecast = memfit.estimate(model, "cpu", batch=1, seq=4, optimizer="adamw-8bit", resume=True)
    load = next(phase for phase in forecast.phases if phase.phase == "load")
    assert load.peak_allocated_bytes - load.allocated_bytes > 8 * 32768 * 64


def test_expandable_segments_give_back_what_quantizing_leaves_in_the_cache(model_folder):
    job = {"batch": 1, "seq": 16, "precision": "fp16", "lora": 4, "quantize": "nf4", "padding": "padded"}
    model = model_folder(vocab_size=131072, hidden_size=1024, intermediate_size=8192, num_hidden_layers=4)
    fixed, expandable = (
        codes(memfit.estimate(model, "t4", alloc_conf=settings, **job))["quantized-loading"].margin_bytes
        for settings in ("", "expandable_segments:True")
    )
    assert fixed >= 2 * 131072 * 1024 * 2 > 4 * expandable  # The embeddings and the head, in 16 bits.


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_free_ram_heeds_a_containers_limit(tmp_path, monkeypatch, line, folder, names):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for level, limit in (tmp_path / folder, 100 * MIB), (tmp_path / folder / "step", "max"):
        level.mkdir(parents=True)
        (level / names[0]).write_text(f"{limit}\n")
        (level / names[1]).write_text(f"{70 * MIB}\n")
        (level / "memory.stat").write_text(f"anon {50 * MIB}\n{names[2]}inactive_file {20 * MIB}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    assert hardware.free_ram_bytes() == 50 * MIB


def test_train_is_judged_against_the_ram_that_is_free(model_folder, tmp_path, monkeypatch):
    from memfit.api import train

    monkeypatch.setattr(train, "free_ram_bytes", lambda: 2 * MIB)
    (tmp_path / "notes.txt").write_text("one two three\n" * 400)
    with pytest.raises(memfit.DoesNotFitError) as refusal:
        memfit.train(
            model_folder(),
            tmp_path / "notes.txt",
            tmp_path / "out",
            "cpu",
            memory="1TiB",
            from_scratch=True,
            tokenizer="bytes",
            seq=64,
        )
    assert refusal.value.forecast.device.memory_bytes == 2 * MIB
    assert train._Budget(None, None).on(find_device("t4"), memfit.Recipe()).host_memory_bytes == 2 * MIB


@pytest.mark.slow
def test_the_suggested_plan_does_not_inherit_a_padding_that_memfit_chose(run, model_folder):
    job = "estimate", model_folder(max_position_embeddings=2**16), "--device", "t4", "--seq", 2**15, "--batch", 2
    chosen, asked = (run(*job, *flags)[1].partition("memfit plan")[2] for flags in ([], ["--padding", "none"]))
    assert "--global-batch 2" in chosen and "--padding" not in chosen
    assert "--padding none" in asked
