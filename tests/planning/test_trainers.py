import itertools
import json
import sys
import types

import bitsandbytes
import peft
import pytest
import torch
from transformers import Adafactor, AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import memfit
from memfit.core.trainer_options import OPTIMIZERS
from memfit.scripts import trainer_job
from memfit.scripts.trainer_job import read_trainer

SCRIPT = """
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained({folder!r}))
rows = [{{"input_ids": [7] * 96, "labels": [7] * 96}}] * 16
arguments = TrainingArguments("out", per_device_train_batch_size=4, gradient_accumulation_steps=3, fp16=True)
Trainer(model, arguments, train_dataset=rows).train()
"""


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}


def new_trainer(llama, tmp_path, lora=False, **arguments):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama, vocab_size=600))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1)) if lora else model
    rows = [{"input_ids": [7] * length, "note": "unused"} for length in (*range(20, 40), 400, 30)]
    return Trainer(model, TrainingArguments(tmp_path, use_cpu=True, **arguments), pad, train_dataset=rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::memfit.PlanWarning")
@pytest.mark.parametrize("lora", [False, True])
def test_a_trainers_plan_fits_that_trainer(llama, tmp_path, lora):
    trainer = new_trainer(llama, tmp_path, lora, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    random_state = torch.get_rng_state()
    memfit.plan(trainer, memory="16MiB", device="cpu", quiet=True).save(tmp_path / "plan.json")
    plan = memfit.Plan.load(tmp_path / "plan.json")
    assert torch.equal(random_state, torch.get_rng_state())
    assert (plan.job.seq, plan.global_batch, plan.job.lora) == (400, 4, 4 if lora else None)
    assert plan.model.parameters == sum(weight.numel() for weight in trainer.model.parameters())
    assert memfit.estimate(plan).peak_allocated_bytes == plan.forecast.peak_allocated_bytes

    model, arguments = memfit.apply(trainer.model, plan), memfit.training_arguments(plan, trainer.args)
    checked = memfit.check(Trainer(model, arguments, pad, trainer.train_dataset), "cpu", memory="16MiB")
    assert checked.peak_allocated_bytes == pytest.approx(plan.forecast.peak_allocated_bytes, rel=0.03)


class Hoarding(Trainer):
    """Its loss holds 4 MiB more for each row than the model's."""

    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs).loss
        return loss + loss.expand(len(inputs["input_ids"]), 2**20).exp().mean()


def hoarding(trainer, arguments=None):
    return Hoarding(trainer.model, arguments or trainer.args, pad, trainer.train_dataset)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::memfit.PlanWarning")
def test_a_trainer_with_its_own_loss_gets_a_plan_that_fits_that_trainer(llama, tmp_path):
    trainer = new_trainer(llama, tmp_path, per_device_train_batch_size=4)
    unaware = memfit.plan(trainer, "cpu", memory="40MiB", quiet=True)
    plan = memfit.plan(hoarding(trainer), "cpu", memory="40MiB", quiet=True)
    assert plan.recipe != unaware.recipe and plan.forecast.verdict == "fits" and plan.global_batch == 4
    assert trainer.args.per_device_train_batch_size == 4

    memfit.apply(trainer.model, plan)
    checked = memfit.check(hoarding(trainer, memfit.training_arguments(plan, trainer.args)), "cpu", memory="40MiB")
    assert checked.peak_allocated_bytes == pytest.approx(plan.forecast.peak_allocated_bytes, rel=0.01)


def test_such_a_trainer_is_not_planned_as_another_job(llama, tmp_path):
    with pytest.raises(memfit.InputError, match=r"Trainer computes the loss in its own way.*rules out"):
        memfit.plan(new_trainer(llama, tmp_path, label_smoothing_factor=0.1), "t4", seq=64)


@pytest.mark.slow
def test_a_scripts_own_loss_is_confirmed_by_running_the_script(run, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loss = "lambda output, *_, **__: output.logits.mean().expand(len(output.logits), 2**28).exp().mean()"
    script = SCRIPT.format(folder=llama).replace("=rows)", f"=rows, compute_loss_func={loss})")
    (tmp_path / "train.py").write_text(script)
    status, out, err = run("plan", "--device", "t4", "--json", "--", sys.executable, "train.py")
    assert status == 0, err
    winner = json.loads(out)["results"][0]
    assert winner["verdict"] == "fits" and winner["peak_allocated_bytes"] > winner["batch"] * 2**30 > 0
    assert winner["batch"] < 12


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return ({"input_ids": [7] * length} for length in self.lengths)


def streaming(llama, tmp_path, lengths, **arguments):
    trainer = new_trainer(llama, tmp_path, max_steps=1000, per_device_train_batch_size=1, **arguments)
    trainer.train_dataset = Stream(lengths)
    return trainer


@pytest.fixture
def quick_scans(monkeypatch):
    """Each batch takes a fiftieth of a second, by this clock."""
    ticks = itertools.count()
    monkeypatch.setattr(trainer_job, "time", types.SimpleNamespace(monotonic=lambda: next(ticks) / 50))


@pytest.mark.usefixtures("quick_scans")
@pytest.mark.parametrize(
    ("lengths", "seq"),
    [
        ([*[16] * 700, 300, 16], 300),
        (itertools.repeat(96), 96),
        (itertools.cycle([*range(10, 64), *[64] * 9]), 64),
    ],
    ids=["late", "packed", "cut"],
)
def test_a_streams_true_length_is_read(llama, tmp_path, lengths, seq):
    found = read_trainer(streaming(llama, tmp_path, lengths))
    assert (found.job.seq, found.unmeasured) == (seq, ())


@pytest.mark.usefixtures("quick_scans")
@pytest.mark.slow
def test_a_stream_whose_length_stays_open_is_refused_unless_it_is_given(llama, tmp_path):
    trainer = streaming(llama, tmp_path, range(1, 10**9))
    with pytest.raises(memfit.InputError, match=r"longer ones may follow.*--seq"):
        memfit.plan(trainer, "t4")
    with pytest.warns(memfit.PlanWarning):
        assert memfit.plan(trainer, "t4", seq=32, quiet=True).job.seq == 32


def test_a_stream_that_can_be_read_once_is_not_used_up(llama, tmp_path):
    trainer = streaming(llama, tmp_path, (length for length in range(5, 105)))
    assert read_trainer(trainer).unmeasured == ("seq",)
    assert len(list(trainer.train_dataset)) == 98


@pytest.mark.usefixtures("quick_scans")
def test_streamed_evaluation_is_counted_for_its_metrics(llama, tmp_path):
    trainer = new_trainer(llama, tmp_path)
    trainer.args.eval_strategy, trainer.compute_metrics = "steps", lambda _: {}
    trainer.eval_dataset = Stream([12] * 301)
    assert read_trainer(trainer).job.eval_examples == 301
    trainer.eval_dataset = Stream(itertools.repeat(12))
    assert read_trainer(trainer).unmeasured == ("eval_examples",)


def test_what_a_job_cannot_describe_is_confirmed_on_the_trainer(llama, tmp_path):
    trainer = new_trainer(llama, tmp_path, lora=True)
    assert read_trainer(trainer).peculiarity is None
    trainer.model.get_input_embeddings().requires_grad_()
    assert "beside the adapters" in read_trainer(trainer).peculiarity
    trainer = new_trainer(llama, tmp_path)
    trainer.model.bfloat16().lm_head.float()
    assert "wider" in read_trainer(trainer).peculiarity
    trainer = new_trainer(llama, tmp_path)
    trainer.data_collator = lambda rows: pad(rows) | {"pixel_values": torch.zeros(len(rows), 3, 8, 8)}
    assert "hold pixel_values" in read_trainer(trainer).peculiarity


def test_a_trainers_own_optimizer_is_read(llama, tmp_path):
    trainer = new_trainer(llama, tmp_path)
    trainer.optimizer = Adafactor(trainer.model.parameters(), beta1=0.9)
    job = read_trainer(trainer).job
    assert (job.optimizer, job.optimizer_arg) == ("adafactor", {"beta1": 0.9})
    trainer.optimizer = bitsandbytes.optim.AdamW8bit(trainer.model.parameters())
    assert read_trainer(trainer).job.optimizer == "adamw-8bit"
    trainer.optimizer = bitsandbytes.optim.AdamW(trainer.model.parameters())
    with pytest.raises(memfit.InputError, match="in 8 bits"):
        read_trainer(trainer)
    trainer.optimizer, trainer.optimizer_cls_and_kwargs = None, (torch.optim.SGD, {"momentum": 0.9})
    assert read_trainer(trainer).job.optimizer_arg == {"momentum": 0.9}


@pytest.mark.parametrize("optim", OPTIMIZERS)
def test_a_named_optimizer_is_read_with_the_state_that_its_arguments_add(llama, tmp_path, optim):
    job = read_trainer(new_trainer(llama, tmp_path, optim=optim, optim_args="momentum=0.9")).job
    assert (job.optimizer, job.optimizer_arg) == (OPTIMIZERS[optim][0], {"momentum": 0.9} if optim == "sgd" else {})


def test_a_trainer_that_makes_its_own_optimizer_must_confirm_its_plan(llama, tmp_path):
    class Thorough(Trainer):
        def create_optimizer(self, *_):
            self.optimizer = torch.optim.AdamW(self.model.parameters(), amsgrad=True)
            return self.optimizer

    usual = new_trainer(llama, tmp_path)
    assert read_trainer(usual).peculiarity is None
    assert "create_optimizer" in read_trainer(Thorough(usual.model, usual.args, pad, usual.train_dataset)).peculiarity


def test_an_optimizer_that_no_plan_covers_is_named(llama, tmp_path):
    with pytest.raises(memfit.InputError, match="adagrad"):
        memfit.plan(new_trainer(llama, tmp_path, optim="adagrad"), "t4")


@pytest.mark.slow
def test_the_job_is_read_from_a_script(run, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT.format(folder=llama))
    status, out, err = run("plan", "--device", "t4", "--json", "--", sys.executable, "train.py")
    assert status == 0, err
    winner = json.loads(out)["results"][0]
    assert (winner["seq"], winner["job"]["precision"]) == (96, "amp-fp16")
    assert winner["batch"] * winner["recipe"]["grad_accum"] == 12


@pytest.mark.slow
def test_a_script_without_a_trainer_is_told_so(run, tmp_path):
    (tmp_path / "loop.py").write_text(
        "import torch\nlayer = torch.nn.Linear(4, 4).cuda()\nlayer(layer.bias).sum().backward()"
    )
    status, _, err = run("plan", "--device", "t4", "--", sys.executable, tmp_path / "loop.py")
    assert status == 2 and "never called a transformers Trainer" in err
