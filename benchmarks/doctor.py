"""What `autotune doctor` and vllm-doctor find on real servers with planted causes, and on sound ones.

    python -m benchmarks.doctor [--vllm-doctor PROGRAM] [CASE ...]

Each case boots real llama.cpp or real CPU vLLM in a container, as the tests do. Clients send it requests. It is then
examined by its URL, with the clients still at work if a queue was planted, and last as `container:NAME`, idle. The exit
code is 1 unless the causes that were found are the planted ones.
"""

import argparse
import json
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gguf
import httpx
import numpy as np
from huggingface_hub import try_to_load_from_cache

from autotune.client import text
from autotune.hosts.agent.machine import free_port, http_status
from tests.support.images import need_docker
from tests.support.llama import llama_image, model_file
from tests.support.vllm import MODEL, vllm_image, vllm_prefix

LLAMA = "llama-server -t 1 -c 4096 --metrics --offline --no-ui --cache-ram 0"
VLLM = "vllm serve --served-model-name smol --max-model-len 1024 --dtype float32"
POOL = "--kv-cache-memory-bytes"
# It opens each prompt with the time, so that no two share a prefix.
CLOCK_TEMPLATE = (
    "{{ strftime_now('%S s, %M min') }}{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@dataclass(frozen=True)
class Case:
    command: str
    planted: tuple[str, ...] = ()
    clients: int = 4
    keeps_queue: bool = False  # the clients go on until the URL has been examined
    prompt_chars: int = 20
    reply_tokens: int = 8


CASES = {
    "llama-sound": Case(f"{LLAMA} -m /m/sound.gguf"),
    "llama-sound-ngram": Case(f"{LLAMA} -m /m/sound.gguf --spec-type ngram-simple -np 1", clients=1),
    "llama-sound-drafter": Case(f"{LLAMA} -m /m/sound.gguf --spec-type draft-simple -md /m/sound.gguf", clients=1),
    "llama-slow": Case(
        f"{LLAMA} -m /m/mtp.gguf --no-cache-prompt -np 1", ("prefix_caching_off", "unused_mtp", "queueing"), 4, True
    ),
    "llama-wasteful": Case(
        f"{LLAMA} -m /m/sound.gguf --spec-type draft-simple -md /m/broken.gguf --chat-template-file /m/clock.jinja",
        ("no_cache_hits", "dead_drafter"),
        clients=1,
    ),
    "llama-broken": Case(f"{LLAMA} -m /m/broken.gguf", ("broken_replies",), clients=1),
    "vllm-sound": Case(f"{VLLM} --model /m/sound {POOL} 512M -sc.method ngram -sc.num_speculative_tokens 3"),
    "vllm-slow": Case(
        f"{VLLM} --model /m/broken-mtp {POOL} 512M --enforce-eager --no-enable-prefix-caching --max-num-seqs 2",
        ("broken_replies", "eager", "prefix_caching_off", "unused_mtp", "queueing"),
        clients=9,
        keeps_queue=True,
    ),
    "vllm-wasteful": Case(
        f"{VLLM} --model /m/sound {POOL} 125M --chat-template /m/clock.jinja "
        "-sc.method draft_model -sc.model /m/broken -sc.num_speculative_tokens 1",
        ("no_cache_hits", "dead_drafter", "preemptions"),
        clients=6,
        prompt_chars=520,  # nearly one cache block, so that each reply needs a second
        reply_tokens=32,
    ),
}


def write_ggufs(folder: Path) -> None:
    """A broken model has its last norm negated, so it picks the least likely token. The MTP head is only named."""
    for name in ("sound", "broken", "mtp"):
        shutil.copy(model_file(), folder / f"{name}.gguf")
    broken = gguf.GGUFReader(folder / "broken.gguf", "r+")
    next(tensor for tensor in broken.tensors if tensor.name == "output_norm.weight").data[:] *= -1
    data = (folder / "mtp.gguf").read_bytes()
    key = b"planted.nextn_predict_layers".rjust(48, b"x")  # the entry's 64 bytes keep the tensors aligned
    (keys,) = struct.unpack_from("<Q", data, 16)
    entry = struct.pack("<Q", len(key)) + key + struct.pack("<II", 4, 1)
    (folder / "mtp.gguf").write_bytes(data[:16] + struct.pack("<Q", keys + 1) + entry + data[24:])


def write_checkpoints(folder: Path) -> None:
    """The same three kinds of model, for vLLM."""
    shutil.copytree(Path(try_to_load_from_cache(MODEL, "config.json")).parent, folder / "sound")
    shutil.copytree(folder / "sound", folder / "broken")
    weights = np.memmap(folder / "broken/model.safetensors", np.uint8)
    start = 8 + int(weights[:8].view("<u8")[0])
    begin, end = json.loads(weights[8:start].tobytes())["model.norm.weight"]["data_offsets"]
    weights[start + begin + 1 : start + end : 2] ^= 0x80  # the sign of each bfloat16
    weights.flush()
    shutil.copytree(folder / "broken", folder / "broken-mtp")
    config = folder / "broken-mtp/config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_nextn_predict_layers": 1}))


@contextmanager
def serving(name: str, case: Case) -> Iterator[tuple[str, str]]:
    """Yield the name and URL of a container that is ready."""
    port, is_vllm = free_port(), case.command.startswith("vllm")
    with tempfile.TemporaryDirectory() as folder:
        (write_checkpoints if is_vllm else write_ggufs)(Path(folder))
        Path(folder, "clock.jinja").write_text(CLOCK_TEMPLATE)
        container = need_docker().containers.run(
            vllm_image() if is_vllm else llama_image(),
            [*shlex.split(case.command), "--host", "127.0.0.1", "--port", str(port)],
            name=f"doctor-{name}-{port}",
            detach=True,
            network_mode="host",
            environment={"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"},  # the image has no compiler
            volumes=[f"{folder}:/m:ro", *([f"{vllm_prefix()}:{vllm_prefix()}:ro"] if is_vllm else [])],
        )
        try:
            while http_status("127.0.0.1", port, "/health") != 200:
                container.reload()
                if container.status == "exited":
                    sys.exit(container.logs().decode())
                time.sleep(1)
            yield container.name, f"http://127.0.0.1:{port}"
        finally:
            container.remove(force=True)


def use(url: str, case: Case, client: int, done: threading.Event) -> None:
    while True:
        prompt = text.prose(f"{client} {time.time()}", 600)[: case.prompt_chars]
        body = {"prompt": prompt, "max_tokens": case.reply_tokens, "ignore_eos": True, "temperature": 0}
        httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
        if done.is_set():
            return


def json_of(*command: str) -> dict:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout)


def ours(server: str) -> set[str]:
    document = json_of(sys.executable, "-m", "autotune", "doctor", server, "--json")
    print(json.dumps(document, indent=1), file=sys.stderr)
    return {finding["cause"] for finding in document["findings"]}


def theirs(program: str | None, url: str) -> set[str]:
    checks = json_of(program, "diagnose", f"{url}/metrics", "--output", "json")["checks"] if program else []
    return {check["id"] for check in checks if check["finding"]}


def measure(name: str, case: Case, vllm_doctor: str | None) -> bool:
    program = vllm_doctor if case.command.startswith("vllm") else None
    done = threading.Event()
    with serving(name, case) as (container, url), ThreadPoolExecutor(case.clients) as pool:
        if not case.keeps_queue:
            done.set()
        clients = [pool.submit(use, url, case, client, done) for client in range(case.clients)]
        try:
            other = theirs(program, url)
            under_load = ours(url) if case.keeps_queue else set()
        finally:
            done.set()
        for client in clients:
            client.result()
        other |= theirs(program, url)
        by_url, by_container = under_load if case.keeps_queue else ours(url), ours(f"container:{container}")
    columns = (set(case.planted), by_container, by_url, other)
    print(f"| {name} | " + " | ".join(", ".join(sorted(causes)) or "none" for causes in columns) + " |", flush=True)
    return by_container | under_load == set(case.planted) >= by_url


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--vllm-doctor", metavar="PROGRAM")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    print("| Case | Planted | As a container | By its URL | vllm-doctor |")
    results = [measure(name, CASES[name], arguments.vllm_doctor) for name in arguments.cases or CASES]
    sys.exit(not all(results))
