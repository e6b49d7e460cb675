import json
import subprocess
import sys

import pytest

from tests.support.owner import AS_PROCESS, BRIEF, RECIPE
from tests.support.scripted_server import serve


@pytest.mark.parametrize(
    ("words", "files", "named"),
    [
        (["absent.yaml"], {}, "absent.yaml"),
        (["s.yaml"], {"s.yaml": "recipe: recipe.yaml\nspace: [unclosed\n"}, "s.yaml, line"),
        (["s.yaml"], {"s.yaml": "recipe: recipe.yaml\nbugdet: 8h\n"}, "Did you mean 'budget'?"),
        (["recipe.yaml", "--set", "kv_cach_dtype=fp8"], {}, "kv_cache_dtype"),
        (["recipe.yaml", "--budget", "soon"], {}, "--budget"),
        (["recipe.yaml", "--storage", "mysql://me:hunter22@127.0.0.1/db"], {}, "me:***@"),
        (["r.yaml", *AS_PROCESS], {"r.yaml": RECIPE + "cluster_only: true\n"}, "sparkrun"),
        (["recipe.yaml"], {}, "Docker"),
    ],
)
def test_bad_input_gets_one_paragraph_before_any_boot(owner, words, files, named):
    for name, text in files.items():
        owner.write(name, text)
    refusal = owner.run("study", "start", *words, exits=2, env={"DOCKER_HOST": f"unix://{owner.folder}/none"}).stderr
    assert named in refusal
    assert refusal.count("\n") == 1
    assert (owner.boots(), owner.study()) == ([], None)


def test_plan_needs_no_docker_and_boots_nothing(owner):
    hooks = "pre_exec: [pip install extra]\npost_commands: [notify-send ready]\nmods: [mods/absent]\n"
    owner.write("recipe.yaml", RECIPE + hooks)
    no_docker = {"DOCKER_HOST": f"unix://{owner.folder}/none"}
    text = owner.run("study", "plan", "recipe.yaml", "--space", "space.yaml", "--budget", "8h", env=no_docker).stdout
    assert text.startswith("Not ready to start:")
    for expected in ("vllm serve acme/tiny", "12 settings", "pip install extra", "ON THE HOST", "absent", "8h"):
        assert expected in text
    plan = owner.json("study", "plan", "recipe.yaml", "--space", "space.yaml", env=no_docker)
    assert (plan["size"], plan["estimate_s"]) == (12, 4 * 3600)
    assert any("Docker" in sentence for sentence in plan["blocking"])
    (fetched,) = [sentence for sentence in plan["missing"] if "`study start` fetches it" in sentence]
    assert not plan["ready"]
    assert fetched not in plan["blocking"]
    assert (owner.boots(), owner.home.exists()) == ([], False)


def test_render_writes_a_recipe_and_keeps_an_original_that_it_replaces(owner):
    changed = owner.json("recipe", "render", "recipe.yaml", "--set", "kv_cache_dtype=fp8_e5m2", "-o", "recipe.yaml")
    assert set(changed) == {"engine", "image", "argv", "env"}
    assert changed["argv"][-2:] == ["--kv-cache-dtype", "fp8_e5m2"]
    assert owner.json("recipe", "render", "recipe.yaml") == changed
    assert (owner.folder / "recipe.yaml.orig").read_text() == RECIPE


def test_a_secret_given_with_set_reaches_the_server_and_not_the_store(owner):
    secret = "set-literal-77aa11"
    extra = json.dumps({"auth": {"api_key": f"inner-{secret}"}})
    sets = ("--set", f"env.HF_TOKEN={secret}", "--set", f"--extra={extra}")
    owner.run("study", "start", "recipe.yaml", *BRIEF, *AS_PROCESS, "--trials", 1, *sets)
    assert owner.boots()[0]["env"]["HF_TOKEN"] == secret
    assert any(f"inner-{secret}" in word for word in owner.boots()[0]["argv"])
    assert "Export it as API_KEY" in owner.read("study", "resume", "--trials", 2, exits=2).stderr
    owner.read("study", "report", "--format", "csv")
    assert [path for path in owner.home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []


def test_probe_measures_a_running_server_with_a_key_from_the_environment(owner):
    with serve(["acme/tiny", "--api-key", "open-sesame"]) as server:
        words = ("probe", f"{server.url}/v1", "--quick", "--workload", "chat", "--quality", "none")
        assert "AUTOTUNE_API_KEY" in owner.run(*words, exits=2).stderr
        found = owner.json(*words, env={"AUTOTUNE_API_KEY": "open-sesame"})
    assert set(found["workloads"][0]) >= {"name", "concurrency", "depth", "decode_tps", "prefill_tps", "ttft_ms"}
    assert found["quality"] is None
    assert [check["name"] for check in found["checks"] if check["passed"] is False] == []


def test_compare_interleaves_recipes_across_engines_and_warns_of_a_confounder(owner):
    sglang = "model: acme/tiny\nruntime: sglang\ncommand: python3 -m sglang.launch_server --model-path acme/tiny"
    owner.write("other.yaml", f"{sglang} --context-length 8192\n")
    owner.script(decode_tps=200, rules=[{"when": {"--context-length": 8192}, "speedup": 3}])
    result = owner.run("compare", "recipe.yaml", "other.yaml", *BRIEF[2:], *AS_PROCESS, "--json")
    shown = json.loads(result.stdout)
    assert [trial["settings"]["recipe"] for trial in shown["trials"]][:2] == ["recipe", "other"]
    assert len(shown["trials"]) >= 6
    assert (shown["verdict"]["kind"], shown["verdict"]["trial"]) == ("better", 1)
    assert "context length (recipe: 4096, other: 8192)" in result.stderr
    assert "sglang" in owner.read("study", "export").stdout


def test_help_loads_no_heavy_library():
    code = "import sys, autotune.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(loaded).isdisjoint({"optuna", "numpy", "pandas", "mlflow", "docker", "httpx", "pydantic", "yaml"})


def test_probe_fails_when_no_reply_can_be_timed(owner):
    with serve(fault="empty") as server:
        result = owner.run("probe", server.url, "--quick", "--workload", "chat", "--quality", "none", "--json", exits=1)
    assert json.loads(result.stdout)["workloads"][0]["decode_tps"] is None
    assert "empty" in result.stderr
