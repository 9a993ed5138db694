"""`flash_attention_2` with no flash-attn installed. Expected sizes are from flash_api.cpp, 2.8.3."""

import pytest
from script_models import INTERPRETERS, LLAMA, assumes, write_model
from scripting import run_command, run_script

pytestmark = pytest.mark.slow

MODELS = """
import json, torch, transformers

def peak_bytes(attention, **batch):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "model", attn_implementation=attention, dtype=torch.bfloat16, use_kernels=True
    ).cuda()
    ids = torch.ones(1 if "position_ids" in batch else 4, 1, dtype=torch.long, device="cuda")
    ids = ids.expand(-1, 8192 // len(ids))
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(ids, labels=ids, use_cache=False, **batch).loss.backward()
    return torch.cuda.max_memory_allocated() - start

mask = (torch.arange(2048) < torch.tensor([[2048], [2047], [2047], [2047]])).long().cuda()
positions = torch.arange(2048).repeat(4)[None].cuda()
peak_bytes("sdpa")  # cuBLAS takes its workspaces.
print(json.dumps({
    "sdpa": peak_bytes("sdpa"),
    "sdpa padded": peak_bytes("sdpa", attention_mask=mask),
    "plain": peak_bytes("flash_attention_2"),
    "padded": peak_bytes("flash_attention_2", attention_mask=mask),
    "packed": peak_bytes("flash_attention_2", position_ids=positions),
    "hub": peak_bytes("kernels-community/flash-attn2"),
}))
"""


def test_the_kernels_allocate_what_their_source_does(tmp_path):
    script = """
        import json, torch
        from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

        def measure(attend, *rows):
            q, k, v = (torch.empty(*rows, heads, 80, dtype=torch.half).cuda().requires_grad_() for heads in (8, 2, 2))
            gradient, start = torch.empty_like(q), torch.cuda.memory_allocated()
            output = attend(q, k, v)
            kept = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            output.backward(gradient)
            return kept - start, torch.cuda.max_memory_allocated() - kept

        ends = torch.tensor([0, 100, 4000], dtype=torch.int32).cuda()
        varlen = lambda *qkv, **options: flash_attn_varlen_func(*qkv, ends, ends, 3900, 3900, **options)
        found = {"batch": measure(flash_attn_func, 4, 1000), "varlen": measure(varlen, 4000)}
        found["deterministic"] = measure(lambda *qkv: varlen(*qkv, deterministic=True), 4000)
        try:
            flash_attn_func(*torch.empty(3, 1, 8, 2, 64).cuda())
        except RuntimeError as error:
            print(json.dumps(found | {"fp32": str(error)}))
    """
    settings = "--device a100-40gb --alloc-conf expandable_segments:True"  # Or whole blocks would count.
    found = run_script(tmp_path, script, flags=settings).printed()
    query, key = 4000 * 8 * 80 * 2, 4000 * 2 * 80 * 2
    for name, rows, copies in (("batch", 4 * 1024, 1), ("varlen", 4000 + 256, 1), ("deterministic", 4000 + 256, 7)):
        kept, scratch = query + 4000 * 8 * 4, rows * 8 * 4 * (1 + copies * 96) + 2 * query
        assert found[name] == pytest.approx([kept, query + 2 * key + scratch], abs=2048), name
    assert found["fp32"] == "FlashAttention only support fp16 and bf16 data type"


@pytest.mark.parametrize("python", INTERPRETERS)
def test_a_model_on_plain_padded_and_packed_batches(tmp_path, python):
    write_model(tmp_path / "model", LLAMA, vocab_size=64)
    (tmp_path / "train.py").write_text(MODELS)
    run = run_command(tmp_path, python, "train.py", flags="--device a100-40gb --steps all")
    assert run.status == 0, run.output
    peaks = run.printed()
    assert peaks["plain"] == peaks["hub"] == pytest.approx(peaks["sdpa"], rel=0.01)  # PyTorch has the same kernels.
    assert peaks["packed"] == pytest.approx(peaks["plain"], rel=0.03)
    assert peaks["plain"] < peaks["padded"] < 1.15 * peaks["plain"] < peaks["sdpa padded"]
    assert assumes(run, "flash-attn is taken to be installed")
    assert assumes(run, "Hub kernels are switched off")


def test_a_t4_raises_flash_attns_own_error(tmp_path):
    write_model(tmp_path / "model", LLAMA)
    script = """
        import torch, transformers
        load = transformers.AutoModel.from_pretrained
        load("model", attn_implementation="flash_attention_2", dtype=torch.half).cuda()(torch.ones(1, 8).long().cuda())
    """
    run = run_script(tmp_path, script)
    assert run.status == 2
    assert "RuntimeError: FlashAttention only supports Ampere GPUs or newer." in run.output
