"""Real llama.cpp for tests: the demo's cached programs, model files and image. The first use fetches them."""

import contextlib
import functools
import socket
import subprocess
import time

import httpx

from autotune.demo import image, llama, model
from autotune.errors import AutotuneError
from tests.support.needs import need


@functools.cache
def _fetched():
    try:
        prefix = llama.llama_prefix(print)
        return prefix, model.model_files(prefix, print), None
    except AutotuneError as error:
        return None, None, error


def _needed():
    prefix, files, error = _fetched()
    need(error is None, f"llama.cpp and the demo's model ({error})")
    return prefix, files


def llama_server():
    """The absolute path of llama-server."""
    return _needed()[0] / "bin" / "llama-server"


def model_file(dtype="q8_0"):
    """A GGUF file: f32, f16, q8_0 (the fastest) or q4_0. They share a folder."""
    return _needed()[1][dtype]


def llama_image():
    """A local image with llama-server, bash, sed, grep and some coreutils on PATH. The model is not in it."""
    reason = image.why_no_docker()
    need(reason is None, f"Docker ({reason})")
    return image.ensure_image(_needed()[0], print)


@contextlib.contextmanager
def running_llama(*flags, dtype="q8_0"):
    """Yield the URL (no /v1) of a ready llama-server on loopback. `flags` come last, so they win."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [llama_server(), "-m", model_file(dtype), "-a", "smol", "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", "1", "-c", "4096", "--metrics", "--offline", "--no-ui", "--cache-ram", "0", *flags]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(url):
                assert server.poll() is None, f"llama-server exited with {server.returncode}"
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def _is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False
