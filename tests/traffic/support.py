"""A recorder to run, a server that does as it is told, and recordings of an invented agent."""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from autotune.cells import Cell
from autotune.client import text
from autotune.speed.workloads import CellRequests
from autotune.study.probe_inputs import read_workload
from autotune.traffic.protocols import CHAT
from autotune.traffic.recording import Writer
from autotune.traffic.request_log import Exchange

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Read a file.", "parameters": SCHEMA}}]


class Recorder:
    """`autotune record`, in a process group of its own, as under a terminal."""

    def __init__(self, url, path, program=("-m", "autotune")):
        command = [sys.executable, *program, "record", url, "-o", str(path)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes, text=True, start_new_session=True)
        self.url = self.process.stdout.readline().split()[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        output, errors = self.process.communicate()
        assert self.process.returncode == 0, errors
        return output, errors


@contextlib.contextmanager
def upstream(answer):
    """Yield the URL of a server that calls `answer(handler, body)` for each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.close_connection = True
            answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))

        do_GET = do_POST

        def begin(self, status=200, **headers):
            self.send_response(status)
            for name, value in {"Transfer-Encoding": "chunked", **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()

        def send(self, data):
            """Empty data ends the reply."""
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def word(content, finish=None):
    return event({"choices": [{"delta": {"content": content}, "finish_reason": finish}]})


def agent_turns(name, turns, *, start=0.0, system_chars=2000, result_chars=600):
    """One conversation of an agent that resends its whole history. Each turn takes 2 s, and one begins every 3 s."""
    fields = {"model": "big", "tools": TOOLS, "temperature": 0.7, "max_tokens": 32_000, "stream": True}
    messages = [
        {"role": "system", "content": text.prose("system", system_chars)},
        {"role": "user", "content": text.prose(name, 200)},
    ]
    for turn in range(turns):
        yield Exchange(CHAT, fields, messages, at=1.8e9 + start + 3 * turn, seconds=2.0, reply_tokens=40)
        call = {"id": f"{name}{turn}", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
        messages = [
            *messages,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text.prose(call["id"], result_chars)},
        ]


def write(path, exchanges):
    writer = Writer(path)
    for exchange in sorted(exchanges, key=lambda exchange: exchange.at):
        writer.write(writer.log.add(exchange))
    writer.close()
    return writer.log


def load(path, **keys):
    return read_workload({"prompts": str(path), **keys}, relative_to=Path(), origin="study.yaml")


def script(workload, *, streams=1, depth=0, context=200_000, brevity=0, verbatim=True, tag="tag", **options):
    return CellRequests(Cell(workload, streams, depth), tag, context, 4.0, brevity, verbatim, **options)


def replayed(workload, **options):
    """The timed requests of every conversation."""
    conversations = map(script(workload, **options).conversation, range(len(workload.prompts)))
    return [request for conversation in conversations for request in conversation if request.timed]
