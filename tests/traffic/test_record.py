import gzip
import json
import os
import resource
import signal
import socket
import threading

import httpx
import pytest

from autotune.errors import InputError
from autotune.traffic.captures import CaptureWriter
from autotune.traffic.proxy import Capture
from autotune.traffic.recorder import record
from tests.traffic.support import Recorder, load, replayed, upstream, word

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
    assert "only the server kept" in captures.sentences()[-2] and "no known protocol: 2" in captures.sentences()[-1]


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
