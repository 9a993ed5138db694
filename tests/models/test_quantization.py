"""QLoRA and 8-bit AdamW, against real steps on the CPU and the real `from_pretrained`."""

import json

import pytest
import torch
import transformers
from measuring import cpu_peak_bytes

import memfit
from memfit.core.catalogue import find_device
from memfit.core.errors import InputError
from memfit.core.job import Job, Recipe
from memfit.models.sources import find_model
from memfit.tasks.base.resolve import resolve
from memfit.training.step import TrainingStep
from memfit.training.workload import Workload

CPU = torch.device("cpu")
QLORA = {"quantize": "nf4", "lora": 8}
_SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 4}
CONFIGS = {
    "qwen2": _SIZES | {"num_key_value_heads": 2},
    "mixtral": _SIZES | {"num_key_value_heads": 2, "num_local_experts": 4},
    "bert": _SIZES,
    "falcon": {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gpt2": {"n_embd": 128, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
}


@pytest.fixture
def folder(tmp_path):
    def write(model_type):
        fields = CONFIGS[model_type] | {"model_type": model_type, "vocab_size": 512}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return str(tmp_path)

    return write


def build(model, **options):
    resolved = resolve(find_model(model), Job(model, seq=16, **options), Recipe(batch=2), "cpu")
    return Workload.build(resolved, find_device("cpu", None))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", QLORA),
        ("qwen2", QLORA | {"precision": "bf16", "no_upcast": True, "optimizer": "adamw-8bit"}),
        ("gpt2", {"optimizer": "adamw-8bit"}),
    ],
)
def test_matches_real_steps_on_the_cpu(folder, model_type, options):
    model = folder(model_type)
    forecast = memfit.estimate(model, "cpu", batch=2, seq=16, **options)
    real_bytes = cpu_peak_bytes(find_model(model), Job(model, seq=16, **options), Recipe(batch=2))
    steps = [phase for phase in forecast.phases if phase.phase != "load"]  # The measured peak leaves loading out.
    assert max(phase.peak_allocated_bytes for phase in steps) == pytest.approx(real_bytes, rel=0.01)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "t5"])
def test_loads_the_weights_that_from_pretrained_does(folder, model_type):
    model = folder(model_type)
    workload = build(model, **QLORA, precision="fp16", no_upcast=True)
    workload.base_model.save_pretrained(model)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = type(workload.base_model).from_pretrained(
        model, quantization_config=config, device_map="cpu", dtype=torch.float16
    )
    loaded = workload.loaded(CPU).base_model.named_parameters()
    ours = {name.replace(".base_layer", ""): weight for name, weight in loaded if ".lora_" not in name}
    assert any(weight.dtype == torch.uint8 for weight in ours.values())
    torch.testing.assert_close(ours, dict(theirs.named_parameters()), rtol=0, atol=0)


def test_counts_true_parameters_and_labels_scales_as_weights(folder):
    model = folder("gpt2")
    plain = memfit.estimate(model, "t4", seq=16, lora=8)
    quantized = memfit.estimate(model, "t4", seq=16, **QLORA)
    assert quantized.model == plain.model
    layers, count = 4, 12 * 128**2
    saved_bytes = 4 * count - (count // 2 + 4 * count // 64 + 512 * layers)  # Codes, scales and a table per layer.
    assert plain.bytes_by_kind["weights"] - quantized.bytes_by_kind["weights"] == saved_bytes


def test_loading_can_be_the_peak(folder):
    forecast = memfit.estimate(folder("qwen2"), "t4", batch=1, seq=8, **QLORA, set={"vocab_size": 500_000})
    assert forecast.peak_site.phase == "load"  # The head is in fp32 and 16 bits at once, while it is cast.


def test_8bit_state_is_labelled_and_spares_embeddings(folder):
    model = folder("gpt2")
    workload = build(model, optimizer="adamw-8bit").loaded(CPU)
    step = TrainingStep(workload.model, workload.job, workload.recipe, CPU)
    step(workload.load_batches(CPU))
    states, body = step.optimizer.state, workload.model.transformer
    assert states[body.wte.weight]["state1"].dtype == torch.float32
    assert states[body.h[0].mlp.c_fc.weight]["state1"].dtype == torch.uint8

    tensors = {value for state in states.values() for value in state.values() if torch.is_tensor(value)}
    forecast = memfit.estimate(model, "cpu", batch=2, seq=64, optimizer="adamw-8bit")
    assert forecast.bytes_by_kind["optimizer_state"] == sum(tensor.nbytes for tensor in tensors)


def test_says_that_fused_experts_are_not_quantized(folder):
    forecast = memfit.estimate(folder("mixtral"), "a100-80gb", seq=16, precision="amp-bf16", **QLORA)
    assert any("does not quantize fused experts" in assumption for assumption in forecast.assumptions)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("falcon", QLORA, "only plain Linear"),
        ("gpt2", QLORA | {"no_upcast": True}, "Add --precision bf16"),
        ("bert", QLORA | {"no_upcast": True, "precision": "amp-fp16", "task": "question-answering"}, "head in fp16"),
        ("gpt2", {"optimizer": "adamw-8bit", "optimizer_impl": "fused"}, "no fused implementation"),
        ("gpt2", {"optimizer": "adamw-8bit", "optimizer_arg": {"is_paged": True}}, "paged state"),
    ],
)
def test_refuses_what_cannot_work(folder, model_type, options, message):
    with pytest.raises(InputError, match=message):
        memfit.estimate(folder(model_type), "t4", seq=16, **options)
