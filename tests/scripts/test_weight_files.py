"""Weights that a script loads itself, or through diffusers, take no RAM, no address space and no download."""

import json
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from script_models import assumes
from scripting import run_script

from memfit.core.errors import InputError
from memfit.core.limits import host_memory_error
from memfit.core.units import GIB

LIMITS = ["-v", "-d"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")


def write_sparse(path, **shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode().ljust(1024)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def under_limit(flag, folder, *arguments):
    limit = f'ulimit {flag} {(16 if torch.version.cuda else 6) * GIB // 1024}; exec "$@"'
    words = ["sh", "-c", limit, "sh", sys.executable, "-m", "memfit", "estimate", "--json", *arguments]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    return json.loads(done.stdout)["results"][0] if done.stdout else None, " ".join(done.stderr.split())


@pytest.mark.slow
def test_data_keeps_its_values_and_weights_have_none(tmp_path):
    data = {"ids": torch.arange(40_000).view(200, 200), "sample_weight": torch.full((40_000,), 2.0)}
    save_file(data | {"empty": torch.ones(0, 3), "step": torch.tensor(7)}, tmp_path / "data.x", {"by": "me"})
    save_file({"weight": torch.ones(256, 256), "bias": torch.ones(256)}, tmp_path / "layer.bin")
    (tmp_path / "cut").write_bytes((tmp_path / "layer.bin").read_bytes()[:-1])
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")
    script = """
        import json, safetensors, torch
        from safetensors.torch import load_file, load_model, save_file

        data = load_file("data.x", device="cuda")
        found = {name: [tensor.is_cuda, list(tensor.shape), tensor.sum().item()] for name, tensor in data.items()}
        with safetensors.safe_open("data.x", "pt") as file:
            rows = file.get_slice("ids")
            found["slice"] = [rows.get_shape(), rows.get_dtype(), rows[1:2, :2].tolist(), file.metadata()]
        with safetensors.safe_open("data.x", "np") as file:
            found["numpy"] = int(file.get_tensor("step"))
        found["layer"] = [tensor.sum().item() for _, tensor in sorted(load_file("layer.bin").items())]
        layer = torch.nn.Linear(256, 256).cuda()
        load_model(layer, "layer.bin", device="cuda")
        save_file(layer.state_dict(), "saved.safetensors")
        with safetensors.safe_open("saved.safetensors", framework="pt", device=0) as file:
            found["saved"] = [(name, file.get_tensor(name).is_cuda) for name in file.keys()]
        for name in ("cut", "pointer", "absent"):
            try:
                load_file(name)
            except Exception as error:
                found[name] = type(error).__name__
        print(json.dumps(found))
    """
    run = run_script(tmp_path, script)
    assert run.result, run.output
    assert run.printed() == {
        "ids": [True, [200, 200], sum(range(40_000))],
        "sample_weight": [True, [40_000], 80_000],
        "empty": [True, [0, 3], 0],
        "step": [True, [], 7],
        "slice": [[200, 200], "I64", [[200, 201]], {"by": "me"}],
        "numpy": 7,
        "layer": [256, 0],
        "saved": [["bias", True], ["weight", True]],
        "cut": "SafetensorError",
        "pointer": "SafetensorError",
        "absent": "FileNotFoundError",
    }


@on_linux
@pytest.mark.parametrize("flag", LIMITS)
@pytest.mark.slow
def test_weights_larger_than_a_limit_on_memory(tmp_path, flag):
    write_sparse(tmp_path / "shard", table=[2**17, 2**16], **{f"w{i}": [2**12, 2**15] for i in range(8)})
    with torch.serialization.skip_data():
        torch.save({f"{i}.weight": torch.empty(2**28) for i in range(20)}, tmp_path / "model.pt")
    (tmp_path / "train.py").write_text("""
import torch
from safetensors.torch import load_file

state, pickled = load_file("shard"), torch.load("model.pt")
assert state["w0"][:4].sum() == 0 and state["w0"].data_ptr() != state["w1"].data_ptr()
assert sum(tensor.nbytes for tensor in pickled.values()) == 20 * 2**30
layer = torch.nn.Linear(2**16, 2**17, bias=False).bfloat16()
layer.load_state_dict({"weight": state["table"]})
layer.cuda()
""")
    result, output = under_limit(flag, tmp_path, "--device", "a100-40gb", "--", sys.executable, "train.py")
    assert result, output
    assert result["peak_allocated_bytes"] == 16 * GIB
    assert result["host_bytes_by_stage"]["load"] == (18 + 20 + 32 + 16) * GIB


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["--devices", "2", "--parallel", "fsdp"]])
def test_offloading_more_than_a_limit_on_address_space(tmp_path, layout):
    job = ["llama-3.1-8b", "--device", "h100-80gb", "--seq", "64", "--precision", "bf16", "--offload", "optimizer"]
    result, output = under_limit("-v", tmp_path, *job, *layout)
    assert result, output
    assert result["host_bytes_by_stage"]["offload"] > 30 * GIB


@on_linux
@pytest.mark.slow
def test_the_script_is_not_blamed_for_the_limit(tmp_path):
    script = "import torch; torch.zeros(2**33)"
    result, output = under_limit("-v", tmp_path, "--device", "t4", "--", sys.executable, "-c", script)
    assert result is None
    assert "This machine refused memory" in output and "`ulimit -v`" in output


def test_a_refusal_of_memory_is_found_behind_another_error():
    error = InputError("Check the config.")
    assert host_memory_error(error) is None
    error.__cause__ = OSError(12, "Cannot allocate memory")
    assert "This machine refused memory" in str(host_memory_error(error))


@pytest.mark.slow
def test_diffusers_loads_models_and_pipelines_from_configs_alone(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [64]}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    (tmp_path / "pipeline/unet/diffusion_pytorch_model.safetensors").unlink()
    script = """
        import json, torch
        from diffusers import BitsAndBytesConfig, DiffusionPipeline, UNet2DModel

        def card_bytes(model):
            return sum(weight.nbytes for weight in model.parameters() if weight.is_cuda)

        def load(folder="pipeline", **options):
            return UNet2DModel.from_pretrained(folder, subfolder="unet", **options)

        pipeline = DiffusionPipeline.from_pretrained("pipeline", variant="fp16", torch_dtype=torch.float16).to("cuda")
        pipeline(num_inference_steps=2, output_type="np")
        pipeline.save_pretrained("new")
        models = [pipeline.unet, load("new").cuda(), load(device_map="cuda"), load(low_cpu_mem_usage=False).cuda()]
        found = {"bytes": list(map(card_bytes, models))}
        for bits in (4, 8):
            model = load(quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}))
            found[bits] = model.mid_block.attentions[0].to_q.weight.nbytes
        print(json.dumps(found))
    """
    run = run_script(tmp_path, script)
    assert run.result, run.output
    count = unet.num_parameters()
    assert run.printed() == {"bytes": [2 * count, *[4 * count] * 3], "4": 64 * 64 // 2, "8": 64 * 64}
    assert not assumes(run, "read as zeros")
    assert not (tmp_path / "new").exists()
