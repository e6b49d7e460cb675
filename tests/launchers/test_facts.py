"""What is known of a model without loading it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
from huggingface_hub import constants

from autotune.hosts.agent.gguf import header
from autotune.hosts.host import open_host
from autotune.launchers import cached_models, hub_facts, model_facts
from autotune.launchers.facts import latest_commit
from autotune.records import LOCAL, ModelFacts

COMMIT = "c" * 40


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_token_list(["a", "b" * 999])
    writer.add_token_types([1, 1])
    writer.add_chat_template("x" * 5000)
    writer.add_uint32("qwen35.nextn_predict_layers", 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_gguf_files_header_is_read_by_path_and_from_the_cache(bench):
    snapshot = bench.cache_model("org/model-GGUF")
    for name in ("model-Q8_0.gguf", "mmproj-Q8_0.gguf"):
        file = write_gguf(snapshot / name)
    (snapshot / "model-Q4_0.gguf").write_bytes(b"another size")
    with open_host(LOCAL) as host:
        for flag, model in (("-m", str(snapshot / "model-Q8_0.gguf")), ("-hf", "org/model-GGUF:Q8_0")):
            facts = model_facts(host, bench.launch(engine="llama_cpp", argv=("llama-server", flag, model), model=model))
            assert facts.gguf == {"general.architecture": "qwen35", "qwen35.nextn_predict_layers": 1}
            assert facts.size_bytes == file.stat().st_size


def test_a_gguf_file_that_is_cut_short_has_no_header(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf").read_bytes()
    for length in (0, 3, 30, 100, len(whole) - 1):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        assert header(str(tmp_path / "cut.gguf")) is None


def test_the_cache_is_listed_without_models_that_are_half_fetched(bench):
    bench.cache_model("org/drafter")
    (bench.cache_model("org/half") / "model.safetensors").unlink()
    with open_host(LOCAL) as host:
        found = cached_models(host, bench.launch())
    assert found == {
        "org/drafter": ModelFacts({"model_type": "llama"}, ("config.json", "model.safetensors"), size_bytes=7)
    }


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        sizes = {
            "config.json": 23,
            "model.safetensors": 900,
            "pytorch_model.bin": 900,
            "original/model.safetensors": 900,
        }
        info = {"id": "org/gated", "sha": COMMIT, "siblings": [{"rfilename": n, "size": s} for n, s in sizes.items()]}
        body = json.dumps(info if self.path.startswith("/api/") else {"model_type": "llama"}).encode()
        self.send_response(200 if self.headers["Authorization"] == "Bearer from-login" else 401)
        for name, value in {"Content-Length": len(body), "ETag": '"abc"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_the_hub_is_asked_with_the_users_login_and_leaves_nothing_in_the_cache(bench, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(bench.home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(bench.folder / "token"))
    hub = bench.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), GatedHub))
    threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
    bench.stack.callback(hub.shutdown)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_address[1]}")
    assert (hub_facts("org/gated"), latest_commit("org/gated")) == (ModelFacts(), None)
    (bench.folder / "token").write_text("from-login")
    facts = hub_facts("org/gated")
    assert (facts.config, facts.size_bytes, latest_commit("org/gated")) == ({"model_type": "llama"}, 900, COMMIT)
    assert not (bench.home / "hub").exists()
