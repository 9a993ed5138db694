"""DeepSpeed's own engine, launcher and configs in a user's script."""

import importlib.util
import json

import pytest
from forked_scripts import forked_scripts  # noqa: F401
from script_models import LLAMA, assumes, write_model
from scripting import run_command, run_script, write_script

from memfit.core.catalogue import find_device
from memfit.core.errors import InputError
from memfit.scripts.command import Command, Order
from memfit.scripts.launchers import first_rank

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
MIB = 2**20
ENGINE = """
    import gc, json, sys, torch, deepspeed

    def engine(model, optimizer="Adam", **config):
        config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": optimizer}} | config
        return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4)))
"""
AUTO = {
    "bf16": {"enabled": "auto"},
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
}


def launched(folder, gpus=4):
    return run_command(folder, "deepspeed", "--num_gpus", gpus, "train.py", flags="--device a100-80gb")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    (tmp_path / "hosts").write_text("a slots=4\nb slots=4\nc slots=4\n")
    (tmp_path / ".deepspeed_env").write_text("PYTORCH_ALLOC_CONF=expandable_segments:True\n")
    monkeypatch.chdir(tmp_path)
    return lambda command, cards=None: first_rank(Order(Command.read(command), find_device("t4"), cards=cards))


@pytest.mark.parametrize(
    ("command", "cards", "processes", "local"),
    [
        ("deepspeed train.py", 8, 8, 8),
        ("ds --num_gpus=2 train.py", 8, 2, 2),
        ("python -m deepspeed.launcher.runner --num_nodes 2 --num_gpus 8 train.py", None, 16, 8),
        ("deepspeed --num_nodes 2 train.py", 8, 8, 4),
        ("deepspeed --include localhost:2,5 train.py", 2, 2, 2),
        ("deepspeed --exclude localhost:0 train.py", 4, 3, 3),
        ("deepspeed --hostfile hosts train.py", None, 12, 4),
        ("deepspeed -H hosts --include a:0,1@c:2,3 train.py", None, 4, 2),
        ("deepspeed -H hosts --num_nodes 2 train.py", None, 8, 4),
        ("CUDA_VISIBLE_DEVICES=1,2,3 deepspeed train.py", None, 3, 3),
        ("CUDA_VISIBLE_DEVICES=1 deepspeed --num_gpus 2 train.py", None, 2, 2),
    ],
)
def test_the_launcher_counts_ranks(launch, command, cards, processes, local):
    order = launch(command, cards)
    variables = order.command.variables
    assert (order.processes, order.visible_cards()) == (processes, local)
    assert (variables["WORLD_SIZE"], variables["LOCAL_SIZE"]) == (str(processes), str(local))
    assert ("PYTORCH_ALLOC_CONF" in variables) == (processes > local)
    assert (order.command.target, order.command.arguments) == ("train.py", ("--local_rank=0",))


def test_the_launcher_runs_a_module(launch):
    command = launch("deepspeed --num_gpus 2 --no_local_rank --module my.train --deepspeed ds.json").command
    assert (command.kind, command.target, command.arguments) == ("module", "my.train", ("--deepspeed", "ds.json"))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("", "Say how many with --devices"),
        ("--hostfile missing", "no hostfile 'missing'"),
        ("-H hosts --num_nodes 4", "--num_nodes is 4, and hosts lists only 3"),
        ("-H hosts --exclude a:0", "3 on a, 4 on b, 4 on c"),
        ("-H hosts --include z", "'z' not found"),
        ("--num_gpus 2 --include localhost:0", "either"),
        ("--num_gpus 2 --autotuning run", "autotuner"),
        ("--num_gpus 2 --no_python", "cannot follow"),
        ("--num_gpus two", "cannot read its command"),
    ],
)
def test_the_launcher_refuses(launch, words, reason):
    with pytest.raises(InputError, match=reason):
        launch(f"deepspeed {words} train.py")


@pytest.mark.slow
def test_each_stage_and_optimizer_keeps_its_share_of_the_state(tmp_path):
    script = """
        started, found = [], {}
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "socket.connect") and started.append(event))
        cases = [(1, "Adam", "bf16"), (2, "Lion", "fp16"), (0, "Lamb", "fp16"), (3, "AdamW", "fp16")]
        for stage, name, dtype in cases:
            zero = {"stage": stage, "reduce_bucket_size": 1e6}
            options = {dtype: {"enabled": True}, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
            model = engine(layers(), name, gradient_clipping=1.0, **options)
            model.backward(model(torch.ones(2, 1024, device="cuda", dtype=model.module[0].weight.dtype)).sum())
            model.step()
            states = (each for state in model.basic_optimizer.state.values() for each in state.values())
            found[name] = sum(each.nbytes for each in states if torch.is_tensor(each) and each.is_cuda)
        print(json.dumps(found | {"started": started}))
    """
    write_script(tmp_path, ENGINE, script)
    run = launched(tmp_path)
    assert run.printed() == {"Adam": 8 * MIB, "Lion": 4 * MIB, "AdamW": 8 * MIB, "Lamb": 32 * MIB, "started": []}
    assert run.script["optimizer_steps"] == 4
    assert assumes(run, "No gradient overflows")
    assert "prefetch-not-reached" in [each["code"] for each in run.result["findings"]]


@pytest.mark.slow
def test_offload_with_accumulation_evaluation_and_a_checkpoint(tmp_path):
    script = """
        import resource
        offload = {"device": "cpu", "pin_memory": True}
        zero = {"stage": 3, "sub_group_size": 1, "offload_optimizer": offload, "offload_param": offload}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        config = {"bf16": {"enabled": True}, "zero_optimization": zero, "wandb": {"enabled": True}}
        before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with deepspeed.zero.Init(config_dict_or_path=config | {"train_micro_batch_size_per_gpu": 2}):
            model = torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(4)))
        model = engine(model, gradient_accumulation_steps=3, **config)
        batch = torch.ones(2, 2**14, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(6):
            model.backward(deepspeed.checkpointing.checkpoint(model.module, batch).sum() + model(batch).sum())
            model.step()
        model.eval()
        with torch.no_grad():
            model(batch)
        model.save_16bit_model("final")
        model.save_checkpoint("checkpoint")
        loaded = model.load_checkpoint("checkpoint")[0]
        grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
        print(json.dumps({"loaded": loaded, "grown_kib": grown_kib}))
    """
    write_script(tmp_path, ENGINE, script)
    run = launched(tmp_path)
    assert "global_step2" in run.printed()["loaded"]
    assert run.printed()["grown_kib"] < 2**19
    assert (run.script["optimizer_steps"], run.script["backward_passes"], run.script["evaluated"]) == (2, 6, True)
    assert not run.result["ranks"]  # ZeRO-3's are alike, so one runs.
    assert "logging to wandb" in run.script["withheld"]
    weights, host = 2**30, run.result["host_bytes_by_stage"]
    assert 18 * weights <= host["offload"] < 24 * weights  # bf16 weights, and fp32 masters, gradients and moments.
    assert host["save"] - host["offload"] == 2 * weights  # Only the first rank gathers.
    assert [each.name for each in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.slow
def test_the_named_ranks_include_the_worst(tmp_path):
    script = """
        from memfit.simulator import state
        sizes = [8192, 2048, 64, 93750]  # The first weight touches all three partitions, and the last only the third.
        model = torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in zip(sizes, sizes[1:])))
        zero = {"stage": 2, "reduce_bucket_size": 1e5}
        model = engine(model, bf16={"enabled": True}, zero_optimization=zero, gradient_accumulation_steps=2)
        for _ in range(4):
            model.backward(model(torch.ones(2, 8192, device="cuda", dtype=torch.bfloat16)).sum())
            model.step()
        named = state.current().differing_ranks
        print(json.dumps({"named": list(named)}))
        named.update({rank: "it is compared" for rank in (1, 2)})
    """
    write_script(tmp_path, ENGINE, script)
    run = launched(tmp_path, gpus=3)
    peaks = {each["rank"]: each["peak_allocated_bytes"] for each in run.result["ranks"]}
    named = run.printed()["named"]
    assert (len(peaks), len(named)) == (3, 1)
    assert peaks[named[0]] == max(peaks.values()) > 1.01 * peaks[0]


@pytest.mark.slow
def test_configs_that_are_wrong_or_cannot_be_simulated(tmp_path):
    (tmp_path / "broken.json").write_text('{"train_batch_size": [')
    micro = {"train_micro_batch_size_per_gpu": 2}
    cases = [
        ("missing.json", "There is no DeepSpeed config 'missing.json'"),
        ("broken.json", "The DeepSpeed config broken.json is not valid"),
        ({}, "needs train_batch_size or train_micro_batch_size_per_gpu"),
        ({"train_batch_size": "auto"}, 'train_batch_size "auto"'),
        (
            micro | {"train_batch_size": 12},
            "12, which is not a multiple of train_micro_batch_size_per_gpu 2 x 4 GPUs = 8",
        ),
        (micro | {"train_batch_size": 8, "gradient_accumulation_steps": 2}, "steps 2 x 4 GPUs = 16"),
        (micro | {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "bfloat16 and fp16"),
        (micro | {"zero_optimization": {"stage": 4}}, "stage is 4"),
        (micro | {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "ZeRO++ quantization"),
        (micro | {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe offload"),
        (micro | {"compile": {"deepcompile": True}}, "DeepCompile"),
    ]
    script = f"""
        from deepspeed.moe.layer import MoE
        calls = [lambda c=c: deepspeed.initialize(model=layers(), config=c) for c in {[each for each, _ in cases]!r}]
        calls += [lambda: deepspeed.PipelineModule([], num_stages=2), lambda: MoE(8, layers())]
        calls += [deepspeed.ops.op_builder.TransformerBuilder().load]
        errors = []
        for call in calls:
            try:
                call()
            except Exception as error:
                errors.append(str(error))
        print(json.dumps({{"errors": errors}}))
    """
    write_script(tmp_path, ENGINE, script)
    reasons = [*(reason for _, reason in cases), "pipeline engine", "mixture-of-experts", "transformer op"]
    for error, reason in zip(launched(tmp_path).printed()["errors"], reasons, strict=True):
        assert reason in error


@pytest.mark.slow
def test_a_config_that_contradicts_trainer_gets_one_sentence(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(AUTO | {"train_batch_size": 32, "gradient_clipping": 0.5}))
    script = """
        import json, sys, torch
        from accelerate.utils import extract_model_from_parallel
        from transformers import TrainingArguments
        extract_model_from_parallel(torch.nn.Linear(2, 2))
        print(json.dumps({"imported": "deepspeed" in sys.modules}))
        TrainingArguments("out", deepspeed="ds.json", per_device_train_batch_size=2)
    """
    write_script(tmp_path, script)
    run = launched(tmp_path)
    assert (run.status, run.printed()) == (2, {"imported": False})
    assert "Traceback" not in run.output
    said = " ".join(run.output.split())
    assert "32 where Trainer has per_device_train_batch_size 2 x gradient_accumulation_steps 1 x 4 GPUs = 8" in said
    assert "gradient_clipping 0.5 where Trainer has max_grad_norm = 1.0" in said


@pytest.mark.slow
def test_trainer_loads_a_model_in_parts_under_accelerate(tmp_path):
    write_model(tmp_path / "model", LLAMA, vocab_size=2**16, dtype="bfloat16")
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
    (tmp_path / "ds.json").write_text(json.dumps(AUTO | {"zero_optimization": zero}))
    config = {
        "distributed_type": "DEEPSPEED",
        "num_machines": 2,
        "num_processes": 8,
        "compute_environment": "LOCAL_MACHINE",
    }
    config["deepspeed_config"] = {"deepspeed_config_file": "ds.json", "zero3_init_flag": True}
    (tmp_path / "accelerate.json").write_text(json.dumps(config))
    script = """
        import json, torch
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        args = TrainingArguments("out", bf16=True, max_steps=2, gradient_accumulation_steps=2, eval_strategy="epoch")
        model = AutoModelForCausalLM.from_pretrained("model")
        print(json.dumps({"loaded_bytes": torch.cuda.memory_allocated()}))
        rows = [{"input_ids": [1] * 8, "labels": [1] * 8}] * 512
        Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8]).train()
    """
    write_script(tmp_path, script)
    run = run_command(tmp_path, "accelerate launch --config_file accelerate.json train.py", flags="--device a100-80gb")
    assert run.result, run.output
    weights_bytes = 2 * run.result["model"]["parameters"]
    assert run.printed()["loaded_bytes"] == pytest.approx(weights_bytes / 8, rel=0.05)
    assert (run.script["layout"]["parallel"], run.script["backward_passes"]) == ("zero3", 4)
    assert (run.script["optimizer_steps"], run.script["evaluated"]) == (2, True)
    assert run.result["host_bytes_by_stage"]["save"] == pytest.approx(weights_bytes, rel=0.01)


@pytest.mark.slow
def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    script = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def configure_model(self):
                self.layer = torch.nn.Linear(512, 512)

            def training_step(self, batch):
                return self.layer(batch).mean()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        options = {"strategy": "deepspeed_stage_3", "precision": "16-mixed", "accumulate_grad_batches": 2}
        lightning.Trainer(max_steps=2, **options).fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 512)))
    """
    run = run_script(tmp_path, script, flags="--device t4 --devices 2")
    assert (run.script["optimizer_steps"], run.script["backward_passes"]) == (2, 4)
    assert run.script["layout"]["parallel"] == "zero3"


@pytest.mark.slow
def test_without_deepspeed_only_its_adam_is_served(tmp_path):
    script = """
        import json, torch
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *more: None if name == "deepspeed" else find(name, *more)

        import deepspeed
        weight = torch.ones(2**20, device="cuda", requires_grad=True)
        weight.sum().backward()
        optimizer = deepspeed.ops.adam.FusedAdam([weight])
        optimizer.step()
        print(json.dumps({"state_bytes": sum(each.nbytes for each in optimizer.state[weight].values())}))
        deepspeed.initialize()
    """
    run = run_script(tmp_path, script)
    assert (run.status, run.printed()) == (2, {"state_bytes": 8 * MIB})
    assert "pip install deepspeed" in " ".join(run.output.split())
