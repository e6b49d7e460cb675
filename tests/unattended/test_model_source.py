"""`org/model` as FILE."""

import json

import pytest

from autotune.errors import InputError
from autotune.recipes import render
from autotune.sources import notes_of, open_source

DENSE = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)

    def put(name, gib, config=None, file="model.safetensors"):
        folder = tmp_path / "hf/hub" / f"models--{name.replace('/', '--')}" / "snapshots/abc"
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config or {}))
        with (folder / file).open("wb") as sparse:
            sparse.truncate(gib << 30)

    return put


def flag(name, model):
    argv = render(open_source(model)[0]).argv
    return argv[argv.index(name) + 1]


def test_context_and_memory_follow_the_models_size(cache):
    cache("acme/small", 8, {**DENSE, "num_hidden_layers": 20, "max_position_embeddings": 32768, "model_type": "qwen3"})
    cache("acme/large", 85, {"text_config": DENSE})
    cache("acme/huge", 140, DENSE)

    assert (flag("--max-model-len", "acme/small"), flag("--gpu-memory-utilization", "acme/small")) == ("32768", "0.25")
    assert flag("--tool-call-parser", "acme/small") == "hermes"
    assert (flag("--max-model-len", "acme/large"), flag("--gpu-memory-utilization", "acme/large")) == ("16384", "0.85")
    with pytest.raises(InputError, match="does not fit one Spark: its weights take 140 GiB"):
        open_source("acme/huge")


def test_gguf_files_are_served_by_llama_cpp(cache):
    cache("acme/heron", 4, file="heron-Q4_K_M.gguf")

    assert render(open_source("acme/heron")[0]).engine == "llama_cpp"
    assert flag("-hf", "acme/heron:Q4_K_M") == "acme/heron:Q4_K_M"


def test_a_path_wins_a_mistyped_one_is_an_error_and_an_unknown_model_is_said_to_be(tmp_path, cache):
    cache("recipes/mine", 1)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine").write_text("docker run vllm/vllm-openai acme/other")

    assert render(open_source("recipes/mine")[0]).model == "acme/other"
    for slip in ("recipes/mien", "recipe/mine.yaml", "./acme/heron"):
        with pytest.raises(InputError, match="does not exist"):
            open_source(slip)
    assert "may not fit" in notes_of(open_source("acme/unknown")[0])[1]
