import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from memfit import InputError
from memfit.models.sources import find_model

CONFIG = {"model_type": "gpt2", "n_layer": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2).replace("\n", "\r\n"), encoding=encoding)
    assert find_model(str(tmp_path)).fields == find_model(str(tmp_path / "config.json")).fields == CONFIG


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model_type": "gpt2",\n}', "not valid JSON.*line"),
        (b"", "not valid JSON"),
        (b"[1]", "model_type"),
        (b'{"hidden_size": 8}', "model_type"),
        (b"\x80\x81\x82\x83\x84", "cannot be read"),
    ],
)
def test_a_broken_config_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        find_model(str(tmp_path))


def test_folders_without_a_config_say_what_they_lack(tmp_path):
    with pytest.raises(InputError, match=r"no config.json"):
        find_model(str(tmp_path))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="base model"):
        find_model(str(tmp_path))
    with pytest.raises(InputError, match="no folder or file"):
        find_model(str(tmp_path / "absent"))


@pytest.mark.parametrize("typed", ["llama-3.2-1b", "Llama3.2-1B", "llama_3.2_1b"])
def test_presets_read_as_typed(typed):
    assert find_model(typed).fields["hidden_size"] == 2048


def test_an_output_folder_does_not_hide_the_preset_that_it_is_named_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gpt2").mkdir()
    assert find_model("gpt2").fields["n_layer"] == 12


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "gated" in self.path or "meta-llama" in self.path
        self.send_response(401 if gated else 404)
        self.send_header(
            "X-Error-Code", "GatedRepo" if gated else "RevisionNotFound" if "/v9/" in self.path else "RepoNotFound"
        )
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def ask_hub(tmp_path):
    """The hub's client reads its address on import, so each question takes a process."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def ask(hub_id, revision=None, **environment):
        code = f"from memfit.models.sources import find_model; print(find_model({hub_id!r}, {revision!r}).warning)"
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        run = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
        return (run.stdout or run.stderr).splitlines()[-1]

    yield ask
    server.shutdown()
    server.server_close()


def test_a_gated_id_falls_back_to_its_preset_and_says_so(ask_hub):
    answer = ask_hub("meta-llama/Llama-3.2-1B")
    assert "is gated" in answer and "preset llama-3.2-1b stands in" in answer


def test_other_hub_failures_offer_the_nearest_presets(ask_hub):
    assert "InputError: 'gated/llama-3.2-9b' is gated" in ask_hub("gated/llama-3.2-9b")
    assert "Nearest presets: llama-3.2-1b" in ask_hub("lama-3.2-1b")
    assert "could not be reached" in ask_hub("some/model", HF_HUB_OFFLINE="1")


def test_a_preset_does_not_stand_in_for_a_revision_that_does_not_exist(ask_hub):
    assert "openai-community/gpt2 has no branch, tag or commit 'v9'" in ask_hub("gpt2", "v9")
