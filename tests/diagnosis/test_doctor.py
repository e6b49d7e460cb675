"""`autotune doctor SERVER`, on the scripted server at a URL and in a container."""

import json
import threading
import uuid
from contextlib import suppress

import httpx
import pytest

from autotune.hosts.agent import machine
from tests.support.images import need_docker, scripted_image
from tests.support.owner import Owner, wait_until
from tests.support.scripted_server import SCRIPT_VARIABLE, serve
from tests.support.sshd import running_sshd

MTP = ("acme/tiny", "--speculative-config", '{"method":"mtp","num_speculative_tokens":3}')
SGLANG = ("--model-path", "acme/tiny", "--enable-metrics")
KEY = "a-key-of-the-owners"


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path)


def checked(owner, server, *words):
    return json.loads(owner.read("doctor", server, "--json", *words).stdout)


def causes(document):
    return [finding["cause"] for finding in document["findings"]]


@pytest.mark.parametrize(
    ("argv", "script", "expected"),
    [
        (MTP, {}, []),
        (("acme/tiny",), {"block_tokens": 2096}, []),
        (("acme/tiny", "--no-enable-prefix-caching"), {"loops": True}, ["broken_replies", "prefix_caching_off"]),
        (MTP, {"acceptance": [], "cache_never_hits": True}, ["no_cache_hits", "dead_drafter"]),
        (("acme/tiny",), {"thinking_tokens": 20, "thinking_field": "content"}, ["no_reasoning_parser"]),
        (("acme/tiny",), {"fault": "http_500"}, ["broken_replies"]),
        (("acme/tiny",), {"answers": dict.fromkeys(("Rename", "north gate"), "of harbour lint")}, ["broken_replies"]),
        (("acme/tiny",), {"thinking_tokens": 300, "thinking_switch": False}, []),
        (SGLANG, {"engine": "sglang"}, []),
        (
            (*SGLANG, "--disable-cuda-graph", "--disable-radix-cache", "--speculative-algorithm", "NEXTN"),
            {"engine": "sglang", "acceptance": []},
            ["eager", "prefix_caching_off", "dead_drafter"],
        ),
    ],
)
def test_a_url_is_diagnosed_from_its_pages_and_the_probes(owner, argv, script, expected):
    with serve(argv, **script) as server:
        document = checked(owner, server.url)
    assert causes(document) == expected
    assert all(list(finding) == ["cause", "evidence", "fix", "set"] for finding in document["findings"])


def test_it_says_what_it_could_not_see_and_names_no_address(owner):
    with serve(("/home/someone/models/tiny",), missing=("/metrics",)) as server:
        text = owner.read("doctor", f"{server.url}/v1").stdout
    assert text.startswith("tiny on ")
    for words in ("no problem found in what could be seen", "its flags", "its counters", "the model's config"):
        assert words in text
    assert "someone" not in text
    assert "127.0.0.1" not in text


def test_a_server_that_others_use_gets_only_short_requests_one_at_a_time(owner):
    with serve(cache_never_hits=True, stall_on="the owner's own") as server:
        body = {"messages": [{"role": "user", "content": "the owner's own"}], "stream": True}

        def use():
            with suppress(httpx.HTTPError):
                httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60, trust_env=False)

        threading.Thread(target=use, daemon=True).start()
        wait_until(lambda: server.streams)
        document = checked(owner, server.url)
        assert max(len(str(request)) for request in server.requests) < 4000
    assert document["decode_tps"] is None
    assert any("others were using it" in subject for subject in document["unseen"])


def test_a_server_that_is_not_there_is_an_error(owner):
    assert "Nothing answers" in owner.read("doctor", f"localhost:{machine.free_port()}", exits=1).stderr


def test_a_containers_flags_log_config_and_key_are_read_here_and_over_ssh(owner):
    config = owner.write("model/config.json", json.dumps({"num_nextn_predict_layers": 1}))
    owner.write("model/model.safetensors", "w" * 1000)
    script = {"boot_log": "spark:9:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"}
    port, name = machine.free_port(), f"doctor-{uuid.uuid4().hex[:8]}"
    container = need_docker().containers.run(
        scripted_image(),
        ["sleep", "infinity"],
        name=name,
        detach=True,
        network_mode="host",
        volumes=[f"{config.parent}:/model:ro"],
        environment={SCRIPT_VARIABLE: json.dumps(script)},
    )
    try:
        command = f"vllm serve /model --port {port} --enforce-eager --api-key {KEY} >/tmp/serve.log 2>&1"
        container.exec_run(["sh", "-c", command], detach=True)
        wait_until(lambda: machine.http_status("127.0.0.1", port, "/health") == 200, 60)
        document = checked(owner, f"container:{name}")
        with running_sshd(owner.folder / "ssh") as sshd:
            owner.env["PATH"] = sshd.path
            over_ssh = checked(owner, f"container:{name}", "--host", "spark-a")
    finally:
        container.remove(force=True)
    assert causes(over_ssh) == causes(document) == ["eager", "nccl_on_tcp", "unused_mtp"]
    assert (document["unseen"], document["gb10_ceiling_tps"]) == ([], 273e9 / 1000)
    assert KEY not in json.dumps(document)
