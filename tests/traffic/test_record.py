import gzip
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import threading

import httpx
import pytest

from autotune.errors import InputError
from autotune.traffic import addresses
from autotune.traffic import recorder as recorder_module
from autotune.traffic.captures import CaptureWriter
from autotune.traffic.proxy import Capture
from autotune.traffic.recorder import Backlog, record
from tests.traffic.support import Recorder, agent_turns, load, replayed, upstream, word, write

KEY = "an-owners-own-key-0123456789"
CHAT = "/v1/chat/completions"


def ask(words):
    return {"model": "big", "stream": True, "messages": [{"role": "user", "content": words}]}


def prompts(path):
    return sorted(request.messages[-1]["content"] for request in replayed(load(path)))


def test_everything_passes_unchanged_and_unbuffered_and_a_kill_loses_only_the_request_in_flight(tmp_path):
    seen, first_word_read, killed = [], threading.Event(), threading.Event()

    def answer(handler, body):
        seen.append((handler.path, dict(handler.headers), body))
        if handler.command == "GET":
            handler.begin(418, Content_Encoding="gzip", X_Own="yes")
            handler.send(gzip.compress(b"models"))
            return handler.send(b"")
        handler.begin(Content_Type="text/event-stream")
        handler.send(word("One"))
        if b"dies" in body:
            return None
        if b"hangs" in body:
            return killed.wait()
        first_word_read.wait()  # a proxy that buffers would wait for ever
        handler.send(word(" two", "stop"))
        return handler.send(b"")

    path = tmp_path / "day.jsonl"
    sent = json.dumps({**ask(f"My key is {KEY}. Café \ud83d"), "api_key": "in-the-body"}, indent=3).encode()
    headers = {"Authorization": f"Bearer {KEY}", "X-Client": "header-value"}
    with upstream(answer) as url, Recorder(f"{url}/v1", path) as recorder, httpx.Client(base_url=recorder.url) as http:
        page = http.get("/v1/models?a=%2F+b")
        assert (page.status_code, page.headers["X-Own"], page.content) == (418, "yes", b"models")
        with pytest.raises(httpx.RemoteProtocolError):
            http.post(CHAT, json=ask("dies"))
        with http.stream("POST", f"{CHAT}?key=in-the-query", content=sent, headers=headers) as response:
            pieces = response.iter_raw()
            assert next(pieces) == word("One")
            first_word_read.set()
            assert b"".join(pieces) == word(" two", "stop")
        with http.stream("POST", CHAT, json=ask("hangs")):
            while path.read_bytes().count(b"\n") < 2:
                killed.wait(0.01)
            os.kill(recorder.process.pid, signal.SIGKILL)
            _, errors = recorder.process.communicate()  # which returns only once the writing process has ended too
        killed.set()

    assert seen[0][0] == "/v1/models?a=%2F+b"
    own_headers = {name: value for name, value in response.request.headers.items() if name != "connection"}
    got_headers = {name.lower(): value for name, value in seen[2][1].items() if name != "Connection"}
    assert (got_headers, seen[2][2]) == ({**own_headers, "host": url.removeprefix("http://")}, sent)
    assert "broke off a reply" in errors
    assert path.stat().st_mode & 0o777 == 0o600
    assert not [secret for secret in (KEY, "header-value", "in-the-") if secret in path.read_text() + errors]
    assert prompts(path) == ["My key is ***. Café ?"]
    assert "Left out: 1 request that the server did not answer." in load(path).about


def test_a_full_disk_and_a_dead_server_are_told_and_the_client_goes_on():
    def answer(handler, _):
        handler.begin()
        handler.send(word("Yes", "stop"))
        handler.send(b"")

    if not os.access("/dev/full", os.W_OK):
        pytest.skip("There is no device that is always full.")
    with upstream(answer) as url:
        recorder = Recorder(url, "/dev/full")
        passed = httpx.post(recorder.url + CHAT, json=ask("Hello"))
    with recorder:
        refused = httpx.post(recorder.url + CHAT, json=ask("Hello"))
        output, errors = recorder.ctrl_c()
    assert passed.content == word("Yes", "stop")
    assert refused.status_code == 502
    assert f"no answer from {url}" in refused.json()["error"]["message"]
    assert "No space left on device" in errors and f"no answer from {url}" in errors
    assert "could not be written: 2 requests" in output


def capture(body, reply=b"", path=CHAT):
    return Capture(path, 1.8e9, json.dumps(body).encode(), {}, 200, {}, [reply], 1.0)


def test_recording_goes_on_after_a_full_disk_and_after_a_torn_line(tmp_path):
    path, told = tmp_path / "day.jsonl", []
    captures = CaptureWriter(path, told.append)
    captures.take(capture(ask("first")))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
    try:
        captures.take(capture(ask("second")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    history = [*ask("second")["messages"], {"role": "assistant", "content": "Yes"}, *ask("third")["messages"]]
    captures.take(capture({"messages": history}))
    captures.take(capture(ask("torn")))
    captures.close()
    os.truncate(path, path.stat().st_size - 20)
    again = CaptureWriter(path, told.append)
    again.take(capture(ask("fourth")))
    again.close()

    assert ["cannot be written" in told[0], "written again" in told[1]] == [True, True]
    assert prompts(path) == ["first", "fourth", "third"]
    assert history in [request.messages for request in replayed(load(path))]
    assert "Left out: 1 request on a line that is cut short or damaged." in again.sentences()


def test_a_response_that_is_continued_by_its_id_is_recorded_whole(tmp_path):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Paris"}]}
    reply = {"object": "response", "id": "resp_1", "output": [said], "usage": {"input_tokens": 9, "output_tokens": 2}}
    captures = CaptureWriter(tmp_path / "day.jsonl", print)
    captures.take(capture({"input": "France?"}, json.dumps(reply).encode(), "/v1/responses"))
    captures.take(capture({"input": "Spain?", "previous_response_id": "resp_1"}, path="/v1/responses"))
    captures.take(capture({"input": "Peru?", "previous_response_id": "resp_0"}, path="/v1/responses"))
    captures.take(capture("no request"))
    captures.take(capture({"prompt": "Once"}, path="/v1/completions"))
    captures.take(capture(ask("How long is this?"), path="/v1/messages/count_tokens"))
    captures.close()

    _, second = replayed(load(tmp_path / "day.jsonl"))
    assert [message["content"] for message in second.messages] == ["France?", "Paris", "Spain?"]
    assert "previous_response_id" not in second.native_body
    assert "only the server kept" in captures.sentences()[-3] and "no known protocol: 2" in captures.sentences()[-1]


def test_bad_arguments_are_refused_and_no_file_is_harmed(tmp_path):
    notes, new = tmp_path / "notes.txt", tmp_path / "new.jsonl"
    notes.write_text("Mine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        here = f"localhost:{port}"
        for url, path, own_port, words in [
            (f"ftp://{here}", new, 0, "not a server's address"),
            (f"http://me:hunter22@{here}", new, 0, "holds a password"),
            (here, new, port, "the server's own port"),
            ("localhost:1", new, port, "Address already in use"),
            (here, notes, 0, "is not a recording"),
            (here, tmp_path / "gone" / "day.jsonl", 0, "cannot be written"),
        ]:
            with pytest.raises(InputError, match=words):
                record(url, path, port=own_port, say=print, tell=print)
    assert (notes.read_text(), new.exists()) == ("Mine", False)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ("sed -i s/surveyor/somebody/g day.jsonl", 4),
        (": > day.jsonl", 0),
        ("rm day.jsonl", 0),
        ("sed -i 3d day.jsonl", 2),
    ],
)
def test_every_turn_after_an_edit_of_the_file_is_recorded(tmp_path, edit, kept):
    path, told = tmp_path / "day.jsonl", []
    captures = CaptureWriter(path, told.append)
    for at, turn in enumerate(agent_turns("one", 8)):
        if at == 4:
            assert "surveyor" in path.read_text()
            subprocess.run(edit, shell=True, cwd=tmp_path, check=True)
        captures.take(capture({**turn.fields, "messages": turn.messages}))
    assert [len(request.messages) for request in replayed(load(path))][kept:] == [10, 12, 14, 16]
    assert captures.sentences()[0].startswith(f"{kept + 4} turns") and len(told) == 1
    assert path.stat().st_mode & 0o777 == 0o600
    if "somebody" in edit:  # what the owner took out is not written again
        assert "surveyor" not in json.dumps(replayed(load(path))[-1].messages[:8])
    captures.close()


@pytest.mark.parametrize(("torn_bytes", "turns"), [(1, 6), (40, 5)])
def test_joining_two_files_loses_only_a_torn_line(tmp_path, torn_bytes, turns):
    first, second = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    write(first, agent_turns("a", 3))
    write(second, agent_turns("b", 3, start=100))
    first.write_bytes(first.read_bytes()[:-torn_bytes] + second.read_bytes())
    assert len(replayed(load(first))) == turns


def test_a_cancelled_reply_gives_no_length(tmp_path):
    cancelled = threading.Semaphore(0)

    def answer(handler, body):
        handler.begin()
        handler.send(word("One") * 4)
        if b"whole" not in body:
            return cancelled.acquire()
        handler.send(word("Two") * 496)
        return handler.send(b"")

    with upstream(answer) as url, Recorder(url, tmp_path / "day.jsonl") as recording:
        with httpx.Client(base_url=recording.url) as http:
            for number in range(3):
                with http.stream("POST", CHAT, json=ask(f"Cancelled {number}")) as response:
                    next(response.iter_raw())
            http.post(CHAT, json=ask("whole"))
        output, _ = recording.ctrl_c()
        cancelled.release(3)
    assert "4 turns" in output and "Reply tokens: median 500," in output


def test_what_waits_for_a_slow_disk_is_bounded_and_the_owner_is_told(monkeypatch):
    turn, disk_is_free, written, told = capture(ask("Hello")), threading.Event(), [], []
    monkeypatch.setattr(recorder_module, "_MOST_WAITING_BYTES", 3 * turn.size_bytes)
    monkeypatch.setattr(recorder_module, "_WAITING_NEWS_S", 0.01)

    def tell(news):
        told.append(news)
        if len(told) == 2:
            disk_is_free.set()

    backlog = Backlog(lambda one: written.append(disk_is_free.wait() and one), tell)
    for _ in range(10):
        backlog.put(turn)
    backlog.finish()
    assert (len(written), backlog.dropped) == (3, 7)
    assert "some go unrecorded" in told[0] and "3 requests left" in told[1]


@pytest.mark.parametrize(
    ("turns", "words"),
    [((2,) * 10, "about 60 more"), ((330,), "nearly all in one conversation"), ((2,) * 40, "That is enough")],
)
def test_the_recorder_says_when_it_has_enough(tmp_path, turns, words):
    talks = [agent_turns(f"talk{at}", count, start=9 * at, result_chars=40) for at, count in enumerate(turns)]
    write(tmp_path / "day.jsonl", [turn for talk in talks for turn in talk])
    captures = CaptureWriter(tmp_path / "day.jsonl", print)
    assert words in captures.sentences()[-1]
    captures.close()


def test_only_an_address_beyond_loopback_is_warned_of_and_no_client_is_sent_to_a_wildcard():
    server = addresses.upstream("localhost:8000")
    with addresses.listener("localhost", 0, server) as near, addresses.listener("0.0.0.0", 0, server) as far:
        assert addresses.exposure(near, server) is None
        assert "anyone on any network" in addresses.exposure(far, server)
        assert "--listen 0.0.0.0" in addresses.silence_advice(near)
        advice, port = addresses.client_advice(far), far.getsockname()[1]
    assert "0.0.0.0" not in advice and f'base_url = "http://{socket.gethostname().lower()}:{port}/v1"' in advice
    for listen, port, words in [
        ("8001", 0, "not an address"),
        ("localhost:1", 2, "two ports"),
        ("0.0.0.0:8000", 0, "own"),
    ]:
        with pytest.raises(InputError, match=words):
            addresses.listener(listen, port, server)


def test_silence_is_told_of(tmp_path):
    impatient = (
        "import runpy, autotune.traffic.proxy as p; p.SILENCE_S = 0; runpy.run_module('autotune', {}, '__main__')"
    )
    with upstream(print) as url, Recorder(url, tmp_path / "day.jsonl", program=("-c", impatient)) as recording:
        told = "".join(itertools.takewhile(lambda line: "Nothing has arrived" not in line, recording.process.stderr))
        assert recording.process.poll() is None
    assert "config.toml" in told and "settings.json" in told
