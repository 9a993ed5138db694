"""Which imports and options get a stand-in, with none of the packages installed."""

import pytest
from script_models import INTERPRETERS, LLAMA, assumes, write_model
from scripting import FORWARD, run_command, run_script

pytestmark = pytest.mark.slow

LIBRARY = """
def finds(name):
    try:
        return __import__(name).__version__
    except ImportError:
        return None
"""
MODELS = """
import json, torch, transformers

def peak_bytes(attention, folder="model", **batch):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention, dtype=torch.bfloat16, use_kernels=True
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
    "3": peak_bytes("flash_attention_3"),
    "3 padded": peak_bytes("flash_attention_3", attention_mask=mask),
    "3 packed": peak_bytes("kernels-community/flash-attn3@main", position_ids=positions),
    "vllm": peak_bytes("kernels-community/vllm-flash-attn3"),
}))
"""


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
    assert peaks["3"] < peaks["3 padded"] < peaks["sdpa padded"]
    assert [peaks["3 packed"], peaks["vllm"]] == pytest.approx([peaks["3"]] * 2, rel=0.03)
    assert assumes(run, "flash-attn is taken to be installed")
    assert assumes(run, "flash-attn-3 is taken to be installed")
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


def test_who_gets_a_stand_in(tmp_path):
    files = {
        "site-packages/modeling_hybrid.py": LIBRARY,
        "site-packages/flash_attn/__init__.py": "raise SystemExit('The compiled package was imported.')",
        "site-packages/flash_attn/layers/__init__.py": "",
        "site-packages/flash_attn/layers/rotary.py": "AUTHOR = 'theirs'",
        "site-packages/xformers/__init__.py": "raise ImportError",
        "site-packages/xformers/ops/fmha/cutlass.py": "from mslk.attention.fmha.cutlass import FwOp",
        "apex.py": "__version__ = 'mine'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """
        sys.path.append(os.path.abspath("site-packages"))
        from modeling_hybrid import finds
        import kernels

        found = {name: finds(name) for name in ("causal_conv1d", "flash_attn", "xformers", "apex")}
        import causal_conv1d
        from flash_attn.layers.rotary import AUTHOR
        found |= {"after the script's import": finds("causal_conv1d"), "installed Python": AUTHOR}
        try:
            import flash_attn_interface
        except ImportError:
            found["flash_attn_interface"] = "absent"
        hub = kernels.get_kernel("kernels-community/flash-attn3", version=1).flash_attn_interface
        try:
            hub.flash_attn_func(*torch.empty(3, 1, 8, 2, 64).half().cuda())
        except RuntimeError as error:
            found["hub"] = str(error)
        loss.backward()
        print(json.dumps(found))
    """
    pytest.importorskip("kernels")
    run = run_script(tmp_path, FORWARD, script, flags="--device b200")
    assert run.result, run.output
    found = run.printed()
    assert "flash-attn 3 runs on Ampere, Ada and Hopper GPUs" in found.pop("hub")
    assert found == {
        "causal_conv1d": None,
        "flash_attn": "2.8.3",
        "xformers": None,
        "apex": "mine",
        "after the script's import": "1.6.1",
        "installed Python": "theirs",
        "flash_attn_interface": "absent",
    }
    assert assumes(run, "causal-conv1d is not installed here")


def test_diffusers_options_name_their_packages(tmp_path):
    script = """
        import json, torch
        from diffusers import UNet2DConditionModel
        from diffusers.models.attention_dispatch import dispatch_attention_fn
        from diffusers.utils.import_utils import is_xformers_available

        unet = UNet2DConditionModel(
            block_out_channels=(64,), cross_attention_dim=64, layers_per_block=1, attention_head_dim=2,
            down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
        ).cuda().half()
        assert is_xformers_available()
        unet.enable_xformers_memory_efficient_attention()
        unet(torch.ones(1, 4, 32, 32).cuda().half(), 1, torch.ones(1, 77, 64).cuda().half()).sample.sum().backward()
        query = torch.ones(1, 64, 2, 64).cuda().half()
        for backend in ("xformers", "flash", "_flash_3"):
            assert dispatch_attention_fn(query, query, query, backend=backend).shape == query.shape
    """
    pytest.importorskip("diffusers")
    run = run_script(tmp_path, script, flags="--device a100-40gb")
    assert run.result, run.output
    assert all(assumes(run, f"{name} is taken to be") for name in ("xformers", "flash-attn", "flash-attn-3"))
