import difflib
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import assume, example, given
from hypothesis import strategies as st

from autotune.launch import ContainerCommand
from autotune.recipes import render, write_back
from autotune.recipes.container_command import container_launch
from autotune.recipes.conventions import conventions_of
from autotune.recipes.read.template import as_sparkrun
from autotune.records import Source
from tests.recipes import samples
from tests.recipes.samples import exported, rendered, source_of
from tests.support.images import scripted_image

AWKWARD = ["on", "010", "1e3", "~", "", "a b", "it's", '"', "$(id)", "`id`", "$HOME", "{port}", "{{x}}", "}", "#x"]
AWKWARD += ["a: b", "a\nb", "\\", "\\ \n", "*", "!", "\u201cq\u201d", "\u00a0", "\u00e9", '{"a":{"b":"it\'s"}}', "\r"]
VALUES = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=3).map("".join)


def added_lines(before, after):
    return [line[2:] for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] == "+"]


def words_under_bash(script, program):
    prelude = f'{program}() {{ printf "%s\\0" "$@"; }}\n'
    return tuple(subprocess.check_output(["bash", "-c", prelude + script]).decode().split("\0")[:-1])


@pytest.mark.parametrize("text", [samples.SPARKRUN, samples.SCRIPTED, samples.SNIPPET, samples.SNIPPET_WITH_SCRIPT])
def test_an_unchanged_launch_gives_the_same_bytes(text):
    assert exported(text).text == text


def test_an_export_changes_only_the_lines_that_it_must():
    off = {"4": ["16"], "--enable-prefix-caching": ["--no-enable-prefix-caching", "--dtype", "half"]}
    text = exported(samples.EUGR, words=off, env={"ATOMIC_ADD": "0"}, image="other", comment="18% faster").text
    assert added_lines(samples.EUGR, text) == [
        "# autotune: 18% faster",
        "container: other   # built locally",
        "  tensor_parallel: 1   # both Sparks",
        "  max_num_seqs: 16",
        "  ATOMIC_ADD: 0",
        "    --no-enable-prefix-caching \\",
        "    --dtype half \\",
        "    -tp {tensor_parallel}",
    ]


def test_a_second_export_replaces_the_comment_and_keeps_windows_line_ends():
    first = exported(samples.SNIPPET.replace("\n", "\r\n"), comment="old\nresult").text
    second = exported(first, comment="new").text
    assert second == samples.SNIPPET.replace("bash\n", "bash\n# autotune: new\n").replace("\n", "\r\n")


def test_a_drafter_is_written_where_sparkrun_fetches_it_and_removed_with_speculation():
    config = '{"method":"dflash","model":"acme/draft","num_speculative_tokens":7}'
    with_drafter = exported(samples.EUGR, words={'{"method":"mtp","num_speculative_tokens":5}': [config]}).text
    assert yaml.safe_load(with_drafter)["defaults"]["speculative_config"] == config
    assert "acme/draft" not in exported(with_drafter, words={"--speculative-config": [], config: []}).text


def test_a_new_model_replaces_the_old_one_and_its_revision():
    text = samples.SPARKRUN + "model_revision: abc\n"
    export = exported(text, words={"acme/heron-30b": ["acme/egret"]}, model="acme/egret", revision=None)
    assert export.text == samples.SPARKRUN.replace("acme/heron-30b", "acme/egret")


def test_a_recipe_without_a_command_gains_one_that_sparkrun_renders():
    recipe = yaml.safe_load(exported(samples.COMMANDLESS).text)
    script = as_sparkrun(recipe["command"], {"model": recipe["model"], **recipe["defaults"]}, escapes=False)
    assert words_under_bash(script, "vllm") == rendered(samples.COMMANDLESS).argv[1:]


@pytest.mark.parametrize("text", samples.ALL, ids=range(len(samples.ALL)))
@given(data=st.data(), format=st.sampled_from(["recipe", "docker"]))
def test_any_edit_survives_export_and_re_reading(text, data, format):
    launch = rendered(text)
    argv = list(launch.argv)
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(3, len(argv)))
        argv[at : at + data.draw(st.integers(0, 2))] = data.draw(st.lists(VALUES | st.just("--new"), max_size=2))
    env = {name: value for name, value in launch.env.items() if name in launch.secrets or data.draw(st.booleans())}
    env |= data.draw(st.dictionaries(st.sampled_from(["LEVEL", "NEW", "ON"]), VALUES, max_size=2))
    launch = replace(launch, argv=tuple(argv), env=env)
    again = render(source_of(write_back(source_of(text), launch, format=format).text), cluster=True)
    launchers_own = conventions_of(launch).env if format == "docker" else {}
    assert (again.argv, again.env, again.image) == (launch.argv, {**launchers_own, **launch.env}, launch.image)
    assert again.shell_words.keys() <= launch.shell_words.keys()


@given(VALUES)
@example("{port}\\ \n")
def test_any_value_reaches_the_server_as_text_under_each_launcher(value):
    expected = tuple(value if word == "4" else word for word in rendered(samples.EUGR).argv[1:])
    recipe = yaml.safe_load(exported(samples.EUGR, words={"4": [value]}).text)
    assert words_under_bash(recipe["command"].format(**recipe["defaults"]), "vllm") == expected
    assert words_under_bash(as_sparkrun(recipe["command"], recipe["defaults"], escapes=True), "vllm") == expected
    command = exported(samples.EUGR, words={"4": [value]}, format="docker").text
    assert words_under_bash(command, "docker")[-len(expected) :] == expected


@pytest.mark.parametrize(
    "text", [samples.with_command("vllm serve m --x {k}", "{}"), "docker run i vllm serve m --x $k"]
)
@given(value=VALUES.filter(str.strip))
def test_a_supplied_placeholder_is_written_into_the_export(text, value):
    assume("$k" not in text or not set(value) & set("*?["))  # the shell would match those against files
    source = source_of(text, placeholders={"k": value})
    launch = render(source)
    assert rendered(write_back(source, launch).text).argv == launch.argv


def test_a_snippet_states_the_entrypoint_that_its_new_image_may_lack():
    text = exported("docker run vllm/vllm-openai a/b --port 1\n", image="mine").text
    assert text == "docker run --entrypoint vllm mine serve a/b --port 1\n"


def test_a_docker_command_mounts_the_cache_and_warns_of_a_mod_that_it_cannot_apply():
    export = exported(samples.EUGR, format="docker")
    assert "--volume ~/.cache/huggingface:/root/.cache/huggingface" in export.text
    assert "does not apply them: fix-template" in export.warnings[0]


def test_a_docker_command_applies_mods_and_hooks_in_a_real_container(tmp_path):
    (tmp_path / "mods/fix").mkdir(parents=True)
    (tmp_path / "mods/fix/run.sh").write_text('#!/bin/bash\necho mod > "$WORKSPACE_DIR/made"\n')
    recipe = f"model: a/b\ncontainer: {scripted_image()}\nmods: [fix]\npre_exec: [echo 'hook!' >> made]\n"
    recipe += "executor_config: {user: root}\n"
    source = Source("r", recipe + "command: cat --squeeze-blank made\n", str(tmp_path))
    command = write_back(source, render(source), format="docker").text
    command = re.sub(r"--(gpus|ulimit) \S+", "", command)  # what only a Spark's Docker is sure to grant
    assert subprocess.check_output(["bash", "-c", f"HOME={tmp_path}\n{command}"], text=True) == "mod\nhook!\n"


def test_a_recipe_from_a_snippet_keeps_its_mounts_and_says_what_it_cannot_keep():
    export = exported(samples.SNIPPET.replace("-dit", "-v ~/models:/models:ro"), format="recipe")
    recipe = yaml.safe_load(export.text)
    assert recipe["executor_config"]["volumes"] == [f"{Path.home()}/models:/models:ro"]
    assert (recipe["model"], recipe["defaults"]["port"]) == ("acme/heron-30b", 8000)
    assert "--publish 127.0.0.1:8000:8000" in export.warnings[1]


def test_a_recipe_without_a_command_keeps_no_default_that_contradicts_its_new_one():
    text = "model: a/b\ndefaults:\n  enable_prefix_caching: true\n  enforce_eager: true\n"
    export = samples.exported(text, words={"--enable-prefix-caching": ["--no-enable-prefix-caching"]})
    assert yaml.safe_load(export.text)["defaults"] == {"enforce_eager": True}


def test_a_scripts_own_arguments_stay_in_its_export():
    export = samples.exported('docker run i vllm serve a --x 1 "$@"\n', words={"1": ["2"]})
    assert export.text == 'docker run i vllm serve a --x 2 "$@"\n'


def test_a_docker_command_gives_the_container_what_sparkrun_and_so_its_trial_did():
    text = exported(samples.SPARKRUN, format="docker").text
    again, given = rendered(text), conventions_of(rendered(samples.SPARKRUN))
    assert {*given.flags, ("--cap-add", "IPC_LOCK")} <= {*again.docker_flags}
    assert again.env == given.env and again.env["CUTE_DSL_ARCH"] == "sm_121a"
    assert text.startswith("mkdir -p ~/.cache/huggingface ~/.cache/sparkrun/")


@pytest.mark.parametrize(
    ("description", "stated"),
    [
        ("MTP with 5 draft tokens", "'MTP', '5 draft tokens'"),
        ("heron-mtp5", "'mtp', 'mtp5'"),
        ("Prefix caching on", "'Prefix caching'"),
        ("Heron 3.5 on 4 cores, 15 tokens/s", None),
    ],
)
def test_an_export_warns_of_a_description_that_states_an_old_value(description, stated):
    new = {'{"method":"mtp","num_speculative_tokens":5}': ['{"method":"ngram"}'], "--enable-prefix-caching": []}
    warnings = exported(f"description: {description}\n{samples.EUGR}", words=new).warnings
    stale = [warning for warning in warnings if "still says" in warning]
    assert stale == [f"The recipe's `description` still says {stated}, which this export changed. Reword it."] * bool(
        stated
    )


@pytest.mark.parametrize("text", [samples.EUGR, samples.SPARKRUN, samples.SNIPPET], ids=["v1", "v2", "docker"])
@pytest.mark.parametrize("format", ["recipe", "docker"])
@pytest.mark.parametrize("secret", ["${API_KEY}", "s3cretValue99"])
def test_a_secret_inside_json_is_exported_as_a_reference(text, format, secret):
    launch = rendered(text)
    launch = replace(launch, argv=(*launch.argv, "--plugin", f'{{"api_key":"{secret}","n":1}}'))
    export = write_back(source_of(text), launch, format=format)
    assert rendered(export.text).argv[-1] == '{"api_key":"${API_KEY}","n":1}'
    assert "API_KEY" in export.warnings[-1]


@pytest.mark.parametrize(
    ("entrypoint", "arguments", "exported"),
    [
        ("bash -c", ["exec vllm serve a/b"], "--entrypoint bash i -c 'exec vllm serve a/b --x 1'"),
        ("/bin/bash", ["-c", "vllm serve a/b"], "i -c 'vllm serve a/b --x 1'"),
        ("/opt/nvidia_entrypoint.sh", ["vllm", "serve", "a/b"], "i vllm serve a/b --x 1"),
        ("python3", ["-m", "sglang.launch_server", "--tp", "1"], "i -m sglang.launch_server --tp 1 --x 1"),
        ("/app/llama-server", ["-m", "/m.gguf"], "i -m /m.gguf --x 1"),
        ("tini -- vllm serve", ["a/b"], "i a/b --x 1"),
    ],
)
def test_a_container_is_exported_whatever_its_images_entrypoint(entrypoint, arguments, exported):
    command = ContainerCommand(tuple(entrypoint.split()), tuple(arguments), is_implied=True)
    launch = container_launch("i", command, ())
    source = Source("container:c", "", form="container", launch=launch)
    text = write_back(source, replace(launch, argv=(*launch.argv, "--x", "1"))).text
    assert text.replace(" \\\n ", "").splitlines()[-1] == f"docker run -d {exported}"
