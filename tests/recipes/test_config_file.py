"""A `--config` file that the server's command names."""

import pytest

from autotune.engines import engine_for
from autotune.records import LOCAL
from autotune.sources import open_source, secrets_again
from autotune.study.rendering import render_recipe

CONFIG = """\
max-model-len: 4096
kv_cache_dtype: fp8
api-key: s3cretValue99
speculative-config: {method: mtp, num_speculative_tokens: 2}
"""
FILES = {
    "host.sh": "vllm serve acme/heron --config etc/vllm.yaml --max-model-len 8192\n",
    "docker.sh": "docker run -v {folder}/etc:/c vllm/vllm-openai "
    "acme/heron --config /c/vllm.yaml --max-model-len 8192\n",
    "recipe.yaml": "model: acme/heron\ncontainer: node\nexecutor_config:\n  volumes: ['{folder}/etc:/c']\n"
    "command: vllm serve acme/heron --config /c/vllm.yaml --max-model-len 8192\n",
    "stack.yaml": "services:\n  llm:\n    image: vllm/vllm-openai\n    volumes: ['./etc:/c']\n"
    "    command: acme/heron --config /c/vllm.yaml --max-model-len 8192\n",
}


@pytest.fixture(params=FILES)
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.recipes.formats.compose_program._program", lambda text: None)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/vllm.yaml").write_text(CONFIG)
    (tmp_path / request.param).write_text(FILES[request.param].format(folder=tmp_path))
    return tmp_path / request.param


def exported(path, **knobs):
    export = render_recipe(str(path), knobs).as_recipe(path.parent)
    path.write_text(export.text)
    return export, render_recipe(str(path), {}).launch


def test_its_settings_are_seen_below_those_of_the_command_and_its_key_is_not_stored(path):
    source, secrets = open_source(str(path))
    launch, engine = render_recipe(str(path), {}).launch, engine_for("vllm")
    assert engine.speculation(launch).method == "mtp"
    assert engine.arguments(launch).text("--max-model-len") == "8192" and "4096" not in launch.argv
    assert "s3cret" not in repr(source)
    assert secrets_again(source, LOCAL) == secrets == {"API_KEY": "s3cretValue99"}


def test_an_export_names_the_file_if_a_flag_can_override_it(path):
    export, launch = exported(path, kv_cache_dtype="fp8_e5m2")
    assert "vllm.yaml" in export.text and "speculative" not in export.text
    assert engine_for("vllm").arguments(launch).text("--kv-cache-dtype") == "fp8_e5m2"


def test_speculation_that_it_sets_can_be_turned_off(path):
    export, launch = exported(path, speculative_method="none")
    assert "--config" not in export.text and "s3cret" not in export.text
    assert "speculative" not in " ".join(launch.argv)
    assert engine_for("vllm").arguments(launch).text("--kv-cache-dtype") == "fp8"


def test_the_model_may_be_named_there_alone(tmp_path):
    (tmp_path / "vllm.yaml").write_text("model: acme/heron\nmax-num-seqs: 4\n")
    (tmp_path / "run.sh").write_text("vllm serve --config vllm.yaml\n")
    export, launch = exported(tmp_path / "run.sh", kv_cache_dtype="fp8")
    assert export.text == "vllm serve --config vllm.yaml --kv-cache-dtype fp8\n"
    assert " ".join(launch.argv) == "vllm serve acme/heron --max-num-seqs 4 --kv-cache-dtype fp8"


def test_a_file_that_cannot_be_reached_is_named(tmp_path):
    (tmp_path / "run.sh").write_text("docker run vllm/vllm-openai acme/heron --config /baked/in.yaml\n")
    assert "do not see the settings in in.yaml" in render_recipe(str(tmp_path / "run.sh"), {}).launch.notes[0]
