"""`from_pretrained` and `save_pretrained` in a script: real shapes and ties, and no weights."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from script_models import INTERPRETERS, LLAMA, MIXTRAL, T5, assumes, contents, write_model
from scripting import run_command, write_script

from memfit.core.units import GIB

COMMIT = "a" * 40
HEADER = json.dumps({"weight": {"dtype": "F32", "shape": [2**15, 2**15], "data_offsets": [0, 4 * GIB]}}).encode()
LARGE_FILE_START = len(HEADER).to_bytes(8, "little") + HEADER
FILES = {"config.json": json.dumps(LLAMA).encode(), "model.safetensors": b"weights", "pytorch_model.bin": b"weights"}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("python", INTERPRETERS)]


class Hub(BaseHTTPRequestHandler):
    """Serves one model."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            files = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in FILES.items()]
            body = json.dumps(files).encode()
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "someone/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif path.endswith("/large.safetensors"):  # A download of more than its header would fail.
            body = LARGE_FILE_START
        else:
            body = FILES.get(path.rpartition("/")[2], b"")
        self.send_response(200 if body else 404)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        if body == LARGE_FILE_START:
            headers["X-Linked-Size"] = len(body) + 4 * GIB
        for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        """It keeps quiet."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        (tmp_path / "cache").mkdir()
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_in(python, folder, script, card="t4"):
    write_script(folder, "import json, torch, transformers\nfrom transformers import AutoModelForCausalLM", script)
    return run_command(folder, python, "train.py", flags=f"--device {card}")


def test_no_weights_are_fetched(python, tmp_path, hub):
    script = """
        import os
        from huggingface_hub import snapshot_download
        folders = snapshot_download("someone/model"), snapshot_download("someone/model", local_dir="local")
        for name in ("someone/model", *folders, "local"):
            model = AutoModelForCausalLM.from_pretrained(name).cuda()
        print(json.dumps({"files": os.listdir(folders[0]), "width": model.lm_head.in_features}))
    """
    run = run_in(python, tmp_path, script)
    assert run.status == 0, run.output
    assert run.printed() == {"files": ["config.json"], "width": 128}
    assert any(path.endswith("/config.json") for path in hub.paths)
    assert [path for path in hub.paths if "safetensors" in path or ".bin" in path] == []
    assert run.script["withheld"] == ["downloading the weights of someone/model"]
    assert not (tmp_path / "local").exists()


def test_only_the_header_of_a_large_safetensors_file_is_fetched(python, tmp_path, hub):
    script = """
        import json
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        hf_hub_download("someone/model", "large.safetensors", local_dir="local")
        paths = hf_hub_download("someone/model", filename="large.safetensors"), "local/large.safetensors"
        weights = [load_file(path, "cuda") for path in paths]
        print(json.dumps({"small": open(hf_hub_download("someone/model", "model.safetensors")).read()}))
    """
    write_script(tmp_path, script)
    run = run_command(tmp_path, python, "train.py")
    assert run.result, run.output
    assert (run.result["peak_allocated_bytes"], run.printed()) == (8 * GIB, {"small": "weights"})
    assert not (tmp_path / "local").exists()


def test_ties_adapters_and_saves_with_weights_that_cannot_be_read(python, tmp_path):
    write_model(tmp_path / "tied", LLAMA, tie_word_embeddings=True)
    write_model(tmp_path / "untied", LLAMA)
    write_model(tmp_path / "t5", T5)
    write_model(tmp_path / "flan", T5, tie_word_embeddings=False)
    write_model(tmp_path / "mt5", T5, model_type="mt5", tie_word_embeddings=False)
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj"]}
    for name, fields in {"adapter": {}, "with-head": {"modules_to_save": ["lm_head"]}}.items():
        (tmp_path / name).mkdir()
        fields = adapter | fields | {"base_model_name_or_path": "untied"}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(fields))
        (tmp_path / name / "adapter_model.safetensors").write_text("Reading this fails.")
    (tmp_path / "untied" / "model.safetensors").write_text("Reading this fails.")
    script = """
        import peft

        def is_tied(model):
            return model.get_input_embeddings().weight is model.get_output_embeddings().weight

        def adapted(model):
            return sum(weight.numel() for name, weight in model.named_parameters() if "lora" in name and weight.is_cuda)

        load, load_t5 = AutoModelForCausalLM.from_pretrained, transformers.AutoModelForSeq2SeqLM.from_pretrained
        models = [load("tied").cuda(), load("tied", device_map="auto"), load("untied")]
        models += map(load_t5, ("t5", "flan", "mt5"))
        tuned = peft.PeftModel.from_pretrained(load("untied", device_map=0), "with-head", is_trainable=True)
        ids = torch.ones(1, 8, dtype=torch.long, device="cuda")
        tuned(ids, labels=ids).loss.backward()
        tuned.save_pretrained("with-head"), tuned.save_pretrained("new")
        again = peft.PeftModel.from_pretrained(load("untied").cuda(), "new", low_cpu_mem_usage=True)
        found = {"ties": list(map(is_tied, models)), "adapted": list(map(adapted, (tuned, again)))}
        found["adapted"] += [adapted(load("adapter", device_map=0))]
        again.merge_and_unload().save_pretrained("untied", push_to_hub=True, repo_id="someone/model")
        found["words"] = len(transformers.AutoTokenizer.from_pretrained("untied"))
        print(json.dumps(found | {"weights": load("untied").num_parameters()}))
    """
    before = contents(tmp_path)
    run = run_in(python, tmp_path, script)
    assert run.status == 0, run.output
    found = run.printed()
    assert found["ties"] == [True, True, False, True, False, False]
    assert (found["adapted"], found["words"]) == ([2 * 4 * 256] * 3, 14)
    assert run.result["host_bytes_by_stage"]["save"] == 4 * found["weights"]
    assert {"save_pretrained to new", "push_to_hub someone/model"} <= set(run.script["withheld"])
    assert {path: data for path, data in contents(tmp_path).items() if path.name != "train.py"} == before


def test_experts_load_twice_and_a_model_that_device_map_would_spill_does_not_fit(python, tmp_path):
    write_model(tmp_path / "experts", MIXTRAL)
    write_model(tmp_path / "large", LLAMA, hidden_size=8192, intermediate_size=32768, num_hidden_layers=6)
    script = """
        model = AutoModelForCausalLM.from_pretrained("experts", device_map=0)
        print("\\n" + json.dumps({"extra": torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()}))
        AutoModelForCausalLM.from_pretrained("large", device_map="auto")
    """
    run = run_in(python, tmp_path, script)
    gate_and_up_bytes = 4 * (4 * 2 * 256 * 128)
    assert run.printed()["extra"] == pytest.approx(gate_and_up_bytes, abs=1024), run.output  # Buffers come later.
    assert run.result["verdict"] == "does-not-fit", run.output
    assert run.result["peak_allocated_bytes"] > 14 * GIB
    assert assumes(run, "would leave part of the model off the GPU")
