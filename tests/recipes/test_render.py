import pytest

from autotune.errors import InputError
from autotune.recipes import placeholders, render
from autotune.records import Source
from tests.recipes import samples
from tests.recipes.samples import rendered, with_command


@pytest.mark.parametrize(
    ("word", "defaults", "expected"),
    [
        ("{model}", "{}", "a/b"),
        ("""'{{"n":{k}}}'""", "{k: 3}", '{"n":3}'),
        ("""'{"a":{"b":{k}}}'""", "{k: 3}", '{"a":{"b":3}}'),
        ("""'{{"x":1}}' '{"a":{"b":{k}}}'""", "{k: 3}", '{"a":{"b":3}}'),
        ("{url}", "{url: 'http://x:{k}', k: 3}", "http://x:3"),
        ("'{j}'", """{j: '{"n":{k}}', k: 3}""", '{"n":3}'),
        ("'{j}'", "{j: {n: true}}", '{"n":true}'),
        ("{k}", "{k: true}", "True"),
        ("${k}", "{k: 3}", "$3"),
        ("${NOPE:-1}", "{}", "${NOPE:-1}"),
        ("'{j}'", """{j: '{"a":{"b":3}}'}""", '{"a":{"b":3}}'),
        ("{k:.2f}", "{k: 0.5}", "0.50"),
    ],
)
def test_placeholders_fill_as_their_author_meant(word, defaults, expected):
    assert rendered(with_command(f"vllm serve m --x {word}", defaults)).argv[-1] == expected


@pytest.mark.parametrize("defaults", ["{}", "{depth: null}"])
def test_a_missing_placeholder_is_named_with_the_option_that_supplies_it(defaults):
    text = with_command("""vllm serve m --x '{{"n":{depth}}}' | awk '{print}'""", defaults)
    with pytest.raises(InputError, match=r"r\.yaml uses depth but .* --set depth=VALUE"):
        rendered(text)
    assert placeholders(Source("r", text)) == {"depth": None}
    assert rendered(text, depth=8).argv[-1] == '{"n":8}'


@pytest.mark.parametrize("word", ["{k}", "'{k}'", '"{k}"'])
@pytest.mark.parametrize("value", ["a; touch x", "$(id)", 'it\'s "so"', "{port}", "a\nb"])
def test_a_supplied_value_never_becomes_shell(word, value):
    launch = rendered(with_command(f"vllm serve m --x {word}"), k=value)
    assert (launch.argv[-2:], launch.shell_words, launch.shell_after) == (("--x", value), {}, "")


def test_a_recipe_that_only_defaults_to_two_nodes_runs_on_one_and_says_so():
    launch = rendered(samples.EUGR)
    assert (launch.argv[-2:], launch.nodes) == (("-tp", "1"), 1)
    assert "defaults to 2 nodes" in launch.notes[0]


@pytest.mark.parametrize(("extra", "cluster"), [("cluster_only: true\n", False), ("min_nodes: 2\n", False), ("", True)])
def test_a_cluster_recipe_keeps_its_parallelism(extra, cluster):
    launch = render(Source("r", samples.EUGR + extra), cluster=cluster)
    assert (launch.argv[-4:], launch.nodes) == (("-tp", "2", "--distributed-executor-backend", "ray"), 2)


def test_the_shell_around_the_server_is_kept_and_its_assignments_become_env():
    launch = rendered(samples.SCRIPTED)
    assert launch.argv[:3] == ("/usr/local/bin/vllm", "serve", "acme/heron-30b")
    assert launch.env == {"CACHE": "/tmp/c", "LEVEL": "2", "MODE": "fast"}
    assert launch.shell_before.endswith("don't\nEND\nexec ")
    assert launch.script().endswith('--template "$HOME/t.jinja" 2>&1 | tee /tmp/log')


def test_eugr_leaves_a_search_path_to_the_containers_shell():
    launch = rendered(samples.EUGR.replace("ATOMIC_ADD: 1", "PATH: /opt/bin:$PATH"))
    assert (launch.env, launch.shell_before) == ({}, 'export PATH="/opt/bin:$PATH"; ')


def test_executor_config_becomes_docker_flags():
    launch = rendered(samples.SPARKRUN)
    assert launch.docker_flags == (("--entrypoint", ""), ("--cap-add", "IPC_LOCK"), ("--volume", "/data:/data"))
    assert launch.pre_exec == ("echo acme/heron-30b",)


def test_only_sparkrun_has_a_default_image():
    assert rendered("model: a/b\nruntime: sglang\n").image == "scitrera/dgx-spark-sglang:latest"
    assert rendered("model: a/b\nruntime: other\ncommand: other-serve --port 1\n").image is None


def test_overrides_apply_for_one_spark():
    text = with_command("vllm serve m --x {k}", "{k: 3, tensor_parallel: 2}") + (
        "overrides:\n"
        "  - {when: {tp: 1, arch: sm_121}, defaults: {k: 4}, env: {A: '{config.k}'}, container: solo}\n"
        "  - {when: {nodes: {gte: 2}}, defaults: {k: 5}}\n"
        "  - {when: {weather: fine}, defaults: {k: 6}}\n"
    )
    launch = rendered(text)
    assert (launch.argv[-1], launch.env, launch.image) == ("4", {"A": "4"}, "solo")
    assert render(Source("r", text), cluster=True).argv[-1] == "5"


def test_a_snippet_is_read_from_among_its_neighbours():
    launch = rendered(samples.SNIPPET)
    assert launch.argv == ("vllm", "serve", "--model", "acme/heron-30b", "--port", "8000", "--limits", '{"image":2}')
    assert (launch.implied_words, launch.image, launch.model) == (2, "vllm/vllm-openai:v1", "acme/heron-30b")
    assert (launch.env, launch.secrets) == ({"LEVEL": "2", "HF_TOKEN": "${HF_TOKEN}"}, ("HF_TOKEN",))
    assert {("--tty", None), ("--gpus", "all"), ("--publish", "127.0.0.1:8000:8000")} <= {*launch.docker_flags}


@pytest.mark.parametrize(
    ("text", "engine", "argv", "implied"),
    [
        ("$ docker run --entrypoint vllm img \\\n> serve a/b", "vllm", "vllm serve a/b", 0),
        ("Here's mine:\n```bash\ndocker run img vllm serve a/b\n```\nIt's fast.", "vllm", "vllm serve a/b", 0),
        ("me@spark:~$ docker container run vllm/vllm-openai a/b", "vllm", "vllm serve a/b", 2),
        ("docker run x/llama.cpp:server -m /m.gguf", "llama_cpp", "llama-server -m /m.gguf", 1),
        ("docker run i python3 -m sglang.launch_server", "sglang", "python3 -m sglang.launch_server", 0),
        ("docker run cuda nvidia-smi\ncd x && docker run i vllm serve a `# why` --b", "vllm", "vllm serve a --b", 0),
        (
            'A=(\n  --x 1 # it\'s\n)\nB="--y 2"\ndocker run i vllm serve a "${A[@]}" $B',
            "vllm",
            "vllm serve a --x 1 --y 2",
            0,
        ),
        ("docker run `\r\n  --gpus \u201call\u201d i `\r\n  vllm serve a", "vllm", "vllm serve a", 0),
        ('M=a\nssh $SPARK "docker run \\\n i vllm serve $M --x \'\\"\'"', "vllm", 'vllm serve a --x "', 0),
        ("docker run i trtllm-serve a/b --port 1", "trtllm-serve", "trtllm-serve a/b --port 1", 0),
        ("docker run me/own a/b --max-model-len 8", "vllm", "vllm serve a/b --max-model-len 8", 2),
        ('docker run i vllm serve a "$@" --b', "vllm", "vllm serve a --b", 0),
        ("if ! sudo -u me timeout 9m docker run i vllm serve a; then exit; fi", "vllm", "vllm serve a", 0),
        ("1. docker pull i\n2. docker run i vllm serve a", "vllm", "vllm serve a", 0),
        ("[Service]\nExecStart=/usr/bin/docker run i vllm serve a", "vllm", "vllm serve a", 0),
        (samples.SNIPPET_IN_SINGLE_QUOTES, "vllm", "vllm serve acme/heron-30b --port 8000", 0),
    ],
)
def test_a_snippet_gives_a_recognisable_server_command(text, engine, argv, implied):
    launch = rendered(text)
    assert (launch.engine, " ".join(launch.argv), launch.implied_words) == (engine, argv, implied)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("services: {a: {image: b}}", "not in this file, but in its image"),
        ("model: a\ncommand: [vllm]", "`command` is a list"),
        ("model: a\nenv: [A=1]", "`env` is a list"),
        (with_command("vllm serve 'a"), "line 1 of `command`: a single quote"),
        ("model: a\ncommand: >\n  vllm serve a \\\n  --x", "backslash"),
        ("docker run i vllm serve $MODEL", "--set MODEL=VALUE"),
        ("MODEL=$1\ndocker run i vllm serve $MODEL", "--set MODEL=VALUE"),
        ('M="${1:?give a model}"\ndocker run i vllm serve $M', "--set M=VALUE"),
        ("docker run i vllm serve $1", "--set 1=VALUE"),
        ("$DOCKER run i vllm serve a --x", "line 1: .* container:NAME"),
        ("./launch-cluster.sh --solo exec vllm serve a", "by way of `launch-cluster.sh`"),
        ("recipe: a.yaml", "is a study file"),
        ("model: a\ncommand: vllm serve a: b", "line 2 is not valid YAML"),
        ("docker run i vllm serve <model>", "<model> is still to be filled in"),
        ("docker run i vllm serve a \\\n# --x \\\n --y", "line 3: --y is cut off"),
        (with_command("docker run i vllm serve a"), "cannot call docker"),
        ("docker run --gpus all", "names no image"),
        ("docker run -d i sleep infinity", "starts no server"),
        (with_command("s {a0}", {f"a{n}": f"{{a{n + 1}}}" * 9 for n in range(9)}), "expand to megabytes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        rendered(text)


def test_a_misspelled_key_does_not_quietly_give_another_command_or_image():
    notes = rendered("model: a/b\nimage: mine\ncomand: vllm serve a/b\nmode: solo\n").notes
    assert [note.rpartition(" ")[2] for note in notes] == ["`command`?", "`container`?"]
