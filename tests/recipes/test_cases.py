"""Small files in the idioms of Spark owners."""

import difflib
import shutil
from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.recipes import without_secrets
from autotune.study.rendering import render_recipe

CASES = Path(__file__).parent / "cases"
HERON, CONTEXT = "vllm serve acme/heron-30b", "--max-model-len 32768"
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'
GGUF = "/models/heron-Q4_K_M.gguf"
READ = {
    "vllm-config.yaml": f"{HERON} {CONTEXT} --gpu-memory-utilization 0.5 --kv-cache-dtype fp8 "
    f"--enable-auto-tool-choice --tool-call-parser hermes {MTP}",
    "token-if-set.sh": f"{HERON} {CONTEXT}",
    "optional-append.sh": f"{HERON} {CONTEXT}",
    "optional-append-inline.sh": f"{HERON} {CONTEXT} {MTP}",
    "case-one-line.sh": f"{HERON}-fp8",
    "case-only.sh": f"{HERON}-fp8",
    "env-file.sh": "vllm serve acme/heron-120b --gpu-memory-utilization 0.7",
    "help-first.sh": HERON,
    "own-key.sh": HERON,
    "key-from-file.sh": HERON,
    "variable-edit.sh": f"{HERON} {CONTEXT} --kv-cache-dtype fp8",
    "guide.md": HERON,
    "compose.yaml": f"{HERON} {CONTEXT} --kv-cache-dtype fp8",
    "host-llama.service": f"/opt/llama/bin/llama-server -m /srv{GGUF} -ngl 99 -c 32768 --port 8080",
    "host-vllm.sh": f"{HERON} --port 8000 {CONTEXT}",
    "llama-swap-folded.yaml": f"llama-server -m {GGUF} -ngl 99 -c 32768",
    "host-check-first.yaml": f"llama-server -m /srv{GGUF} -ngl 99",
    "docker-array.sh": f"{HERON} {CONTEXT}",
    "flag-if-set.sh": f"{HERON} --tool-call-parser hermes",
    "preset.ini": f"llama-server --n-gpu-layers 99 --model /srv{GGUF} --ctx-size 32768",
    "wrapper.sh": "python3 /guard/wrapper.py serve acme/heron-30b --kv-cache-dtype fp8 --gpu-memory-utilization 0.7",
}
REFUSED = {
    "lookup-before-server.sh": "line 7: the server's command is not in this file, but in /inner.sh",
    "host-array.yaml": "line 2 of `command`: the server's command is kept in an array",
    "launch-cluster.sh": "line 1: the server is started by way of `launch-cluster.sh`",
    "compose-run.sh": "line 1: this starts a service of a Compose file",
    "run-recipe-overrides.sh": "line 2: run-recipe.sh runs a recipe. Give that recipe instead, with a --set",
}


def tuned(name):
    kind = "q8_0" if "llama-server" in READ[name] else "fp8_e5m2"
    rendered = render_recipe(str(CASES / name), {"kv_cache_dtype": kind})
    return rendered, rendered.as_recipe(CASES)


@pytest.mark.parametrize("name", READ)
def test_a_case_is_read_rightly_and_its_export_reads_back_with_the_new_setting(name, tmp_path):
    before = render_recipe(str(CASES / name), {}).launch
    assert (" ".join(before.argv), before.engine) == (READ[name], "llama_cpp" if "llama-" in READ[name] else "vllm")
    rendered, export = tuned(name)
    shutil.copy(CASES / "env-file.env", tmp_path)
    (tmp_path / name).write_text(export.text)
    after = render_recipe(str(tmp_path / name), {}).launch
    assert after.argv == rendered.launch.argv != before.argv
    assert (after.image, after.env, after.docker_flags) == (before.image, before.env, before.docker_flags)
    differences = difflib.ndiff(rendered.source.text.splitlines(), export.text.splitlines())
    assert sum(line.startswith("-") for line in differences) <= 1


@pytest.mark.parametrize("name", REFUSED)
def test_a_case_that_is_not_understood_is_refused_with_its_line_and_the_way_in(name):
    with pytest.raises(InputError, match=f"{name}, {REFUSED[name]}.*container:NAME"):
        render_recipe(str(CASES / name), {})


def test_a_test_for_a_token_is_left_as_it_is(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cretValue99")
    rendered, export = tuned("token-if-set.sh")
    assert (rendered.launch.image, rendered.launch.env) == ("vllm/vllm-openai:v0.23.0", {"HF_TOKEN": "${HF_TOKEN}"})
    assert '  ${HF_TOKEN:+-e "HF_TOKEN=$HF_TOKEN"} \\\n' in export.text


def test_a_value_is_changed_in_its_variables_default():
    original = (CASES / "variable-edit.sh").read_text()
    assert tuned("variable-edit.sh")[1].text == original.replace("KV:-fp8", "KV:-fp8_e5m2")


def test_secrets_outside_the_servers_command_are_not_replaced_without_a_word():
    assert "${OPENAI_API_KEY}" in tuned("own-key.sh")[1].warnings[0]


def test_a_guides_other_commands_do_not_come_to_life():
    live = [line for line in tuned("guide.md")[1].text.splitlines() if line and not line.startswith("#")]
    assert [line.split()[:2] for line in live] == [["docker", "run"]]


def test_a_script_whose_other_file_is_missing_is_refused_with_that_files_name(tmp_path):
    with pytest.raises(InputError, match=r"line 2: MODEL depends on .*/env-file\.env, which is missing"):
        render_recipe(shutil.copy(CASES / "env-file.sh", tmp_path), {})


@pytest.mark.parametrize(
    "look_up",
    [
        "sed -e '/^VLLM_API_KEY=/!d' -e 's/VLLM_API_KEY=//' /etc/heron.env",
        "sed -n 's#^export VLLM_API_KEY=##p' /etc/heron.env",
        r"sed -n 's/^VLLM_API_KEY=\(.*\)/\1/p' /etc/heron.env",
        "grep '^VLLM_API_KEY=' /etc/heron.env | cut -d'=' -f2",
        r"grep -oP 'VLLM_API_KEY=\K.*' /etc/heron.env",
        "awk -F= '/^VLLM_API_KEY=/{print $2}' /etc/heron.env",
        "grep 'api_key:' /etc/heron.yaml | awk '{print $2}'",
    ],
)
def test_a_pattern_that_looks_a_key_up_is_no_secret(look_up):
    line = f'VLLM_API_KEY="$({look_up})"'
    assert without_secrets(line) == (line, {})


def test_a_key_that_sed_writes_is_a_secret():
    assert without_secrets("sed -i 's|HF_TOKEN=.*|HF_TOKEN=s3cretValue99|' .env")[1] == {"HF_TOKEN": "s3cretValue99"}


@pytest.mark.parametrize("step", ["site=$(docker run --rm i python3 -c {})", "docker run --rm i python3 -c {}"])
def test_a_step_before_an_unknown_server_is_not_taken_for_it(tmp_path, step):
    (tmp_path / "run.sh").write_text(step.format("'print(1)' a b c d") + "\ndocker run -d i serve-it --model m\n")
    assert render_recipe(str(tmp_path / "run.sh"), {}).launch.argv == ("serve-it", "--model", "m")


def test_a_unit_that_a_drop_in_changes_is_refused_and_both_as_one_file_are_read(tmp_path):
    unit, override = tmp_path / "llm.service", "[Service]\nExecStart=\nExecStart=/usr/bin/vllm serve acme/new\n"
    unit.write_text("[Service]\nExecStart=/usr/bin/vllm serve acme/old\n")
    (tmp_path / "llm.service.d").mkdir()
    (tmp_path / "llm.service.d/override.conf").write_text(override)
    with pytest.raises(InputError, match=r"override\.conf sets ExecStart\. Save what `systemctl cat llm\.service`"):
        render_recipe(str(unit), {})
    (tmp_path / "both.service").write_text(f"# {unit}\n{unit.read_text()}\n# override.conf\n{override}")
    assert render_recipe(str(tmp_path / "both.service"), {}).launch.model == "acme/new"
