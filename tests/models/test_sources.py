import functools
import http.server
import json
import threading
from pathlib import Path

import huggingface_hub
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
def hub(tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **place))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    huggingface_hub.close_session()  # A session keeps the proxies that it started with.
    yield
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def test_a_gated_id_falls_back_to_its_preset_and_says_so(hub):
    warning = find_model("meta-llama/Llama-3.2-1B").warning
    assert "is gated" in warning and "preset llama-3.2-1b stands in" in warning


def test_other_hub_failures_offer_the_nearest_presets(hub, monkeypatch):
    with pytest.raises(InputError, match=r"'gated/llama-3.2-9b' is gated"):
        find_model("gated/llama-3.2-9b")
    with pytest.raises(InputError, match=r"Nearest presets: llama-3.2-1b"):
        find_model("lama-3.2-1b")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="could not be reached"):
        find_model("some/model")


def test_a_preset_does_not_stand_in_for_a_revision_that_does_not_exist(hub):
    with pytest.raises(InputError, match="openai-community/gpt2 has no branch, tag or commit 'v9'"):
        find_model("gpt2", "v9")
