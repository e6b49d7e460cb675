"""What a Docker engine with a GPU would be asked for. The engine is scripted, since the tests have no GPU."""

import json
import socketserver
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import open_host
from autotune.records import LOCAL


class WithNvidiaRuntime(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"ApiVersion": "1.47", "Runtimes": {"nvidia": {}, "runc": {}}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def dockerd(bench, monkeypatch):
    bench.program("nvidia-smi", 'echo "NVIDIA GB10, 580.95.05, [N/A]"')
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), WithNvidiaRuntime) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{engine.server_address[1]}")
        with open_host(LOCAL) as host, closing(Dockerd(host)) as opened:
            yield opened
        engine.shutdown()


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("all", {"Count": -1, "Capabilities": [["gpu"]]}),
        ("device=0", {"DeviceIDs": ["0"], "Capabilities": [["gpu"]]}),
        ("nvidia.com/gpu=all", {"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}),
    ],
)
def test_the_request_is_the_one_that_the_docker_command_makes(dockerd, wanted, expected):
    (request,) = dockerd.gpu_requests(wanted)
    assert {key: value for key, value in request.items() if value} == expected
