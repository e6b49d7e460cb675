import contextlib
import os
import re
import shlex
import socket
import subprocess
import time

import httpx

from autotune.engines import engine_for
from autotune.records import ModelFacts
from autotune.space import METHOD, TOKENS
from tests.support.commands import applied, launch
from tests.support.llama import llama_server, model_file

ENGINE = engine_for("llama_cpp")


@contextlib.contextmanager
def serving(settings, log, env=None):
    files = ModelFacts(files=tuple(path.name for path in model_file().parent.iterdir()))
    command = shlex.join([str(llama_server()), "-m", str(model_file("f16")), "-t", "1", "-c", "1024", "--offline"])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    trial = ENGINE.for_trial(applied(command, settings, files, env=env), host="127.0.0.1", port=port, revisions={})
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)
    env = {**os.environ, **trial.env}
    with client, log.open("w") as out, subprocess.Popen(trial.argv, stdout=out, stderr=out, env=env) as server:
        try:
            while "all slots are idle" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            pages = {path: client.get(path).text for path in ENGINE.info_paths}
            yield client, ENGINE.read_boot(trial, seconds=1, log=log.read_text(), pages=pages)
        finally:
            server.kill()


def test_every_flag_and_variable_in_the_table_is_one_that_llama_server_knows():
    usage = subprocess.run([llama_server(), "--help"], capture_output=True, text=True, check=True).stdout
    syntax = ENGINE.syntax
    ours = {*syntax.single, *syntax.on_off, *syntax.switches, *syntax.aliases, *syntax.negatives}
    assert {*ours, *syntax.variables.values()} <= set(re.findall(r"[\w-]+", usage))


def test_what_llama_server_says_of_itself_is_read_and_held_against_a_command():
    asked = launch(f"{llama_server()} -m m.gguf")
    answer = subprocess.run(ENGINE.question(asked), capture_output=True, text=True, check=True).stdout
    engine = ENGINE.knowing(ENGINE.read_answer(answer))
    taken = launch("llama-server -m m.gguf -fa 1 --no-mmap -ctk q8_0 --spec-type ngram-mod,draft-mtp --draft-p-min 0.5")
    assert not list(engine.refusals(taken))
    refused = launch("llama-server -m m.gguf -ctk fp8 --spec-type draft-dflash --draft-max 4 --load-mode none")
    assert len(list(engine.refusals(refused))) == 4
    assert engine.speculation(launch("llama-server --spec-type draft-mtp")).tokens == 16


def test_all_five_knobs_take_effect_even_with_a_short_draft(tmp_path):
    settings = {
        "dtype": "q8_0",
        "kv_cache_dtype": "q8_0",
        "prefix_caching": False,
        METHOD: "ngram",
        TOKENS: 4,
        "-np": 2,
    }
    request = {"prompt": " ".join(["red green blue black white pink"] * 5), "n_predict": 20, "temperature": 0}
    with serving(settings, tmp_path / "log") as (client, boot):
        timings = [client.post("/completion", json=request).json()["timings"] for _ in range(2)]
    assert (boot.resolved, boot.no_effect) == ({"dtype": "q8_0", METHOD: "ngram"}, {})
    assert (boot.context_tokens, boot.kv_capacity_tokens, boot.seats) == (512, 1024, 2)
    assert boot.phases_s.keys() == {"weights", "warm-up"}
    assert timings[1]["draft_n_accepted"] > 0
    assert timings[1]["cache_n"] == 0


def test_settings_that_boot_and_do_nothing_are_reported(tmp_path):
    with serving({"dtype": "q8_0", METHOD: "draft_model", "--swa-full": True}, tmp_path / "log") as (_, boot):
        assert boot.no_effect.keys() == {METHOD, "--swa-full"}
        assert boot.kv_capacity_tokens == 1024


def test_a_trial_without_speculation_does_not_draft_when_the_recipes_variable_asks_for_it(tmp_path):
    settings = {"dtype": "q8_0", METHOD: "none"}
    with serving(settings, tmp_path / "log", env={"LLAMA_ARG_SPEC_TYPE": "ngram-simple"}) as (_, boot):
        assert boot.resolved[METHOD] == "none"
