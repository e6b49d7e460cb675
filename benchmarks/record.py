"""What recording costs, and how true a replay is. Run from the repository's root, on a quiet machine:

    python -m benchmarks.record delay       the time that the proxy adds to the first token
    python -m benchmarks.record day         the size of a day's file, and the time to load it
    python -m benchmarks.record sharegpt    memory to load a 670 MB list in ShareGPT's shape
    python -m benchmarks.record replay      cache hits of a session on real llama.cpp, and of its replay

Each prints its figures, and exits with 1 if it misses its target.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from autotune.cells import Cell, joined
from autotune.client import text
from autotune.records import ProbeOptions
from autotune.trial.http_probes import HttpProbes
from tests.support.llama import running_llama
from tests.traffic.support import Recorder, agent_turns, load, word, write

MOST_DELAY_MS, MOST_MEMORY_MB, MOST_POINTS = 5, 300, 5
# The server of `delay` costs next to nothing itself: 50 ms to the first token, then 40 tokens/s, as on a Spark.
FIRST_TOKEN_S, TOKEN_S, REPLY_TOKENS = 0.05, 0.025, 40
DEMO_FLAGS = ("--cache-ram", "256")
LOAD_AND_REPORT = """
import pathlib, re, sys, time
began = time.perf_counter()
from autotune.study.probe_inputs import read_workload
workload = read_workload(sys.argv[1], relative_to=pathlib.Path(), origin="")
print(*workload.about, sep="\\n", file=sys.stderr)
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(time.perf_counter() - began, int(peak_kb) * 1024 / 1e6)
"""


def serve(listener):
    async def answer(request):
        await request.content.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(FIRST_TOKEN_S)
        for _ in range(REPLY_TOKENS):
            await response.write(word(" word"))
            await asyncio.sleep(TOKEN_S)
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def paced_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(listener,))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


async def first_tokens_ms(url, conversations, *, together):
    """Streams begin at scattered moments, as clients do, or else `together` in one instant."""

    async def stream(http, bodies, chance):
        waits = []
        await asyncio.sleep(0 if together else chance.random() * TOKEN_S * REPLY_TOKENS)
        for body in bodies:
            began = time.perf_counter()
            async with http.post(f"{url}/v1/chat/completions", data=body) as response:
                await response.content.readline()
                waits.append(1000 * (time.perf_counter() - began))
                await response.read()
        return waits

    async with aiohttp.ClientSession() as http:
        streams = [stream(http, bodies, random.Random(at)) for at, bodies in enumerate(conversations)]
        return [wait for waits in await asyncio.gather(*streams) for wait in waits]


def delay(folder):
    met = True
    with paced_server() as url, Recorder(url, folder / "day.jsonl") as recorder:
        print("streams  request  arrival    direct ms  added ms: median    p90")
        for streams, kilobytes, together in [(1, 100, False), (32, 2, False), (32, 100, False), (32, 100, True)]:
            turns = 1 if together else 8 if streams == 1 else 3
            conversations = [
                [json.dumps({**turn.fields, "messages": turn.messages}).encode() for turn in exchanges]
                for exchanges in (agent_turns(str(at), turns, system_chars=1000 * kilobytes) for at in range(streams))
            ]
            waits = {url: [], recorder.url: []}
            for address in [url, recorder.url] * 3:
                waits[address] += asyncio.run(first_tokens_ms(address, conversations, together=together))
            direct, proxied = (statistics.quantiles(found, n=10) for found in waits.values())
            median, p90 = proxied[4] - direct[4], proxied[8] - direct[8]
            arrival = "together" if together else "scattered"
            print(f"{streams:7}  {kilobytes:4} kB  {arrival:9}  {direct[4]:9.1f}  {median:16.1f}  {p90:5.1f}")
            met = met and (together or median < MOST_DELAY_MS)
        print(recorder.ctrl_c()[0])
    return met


def loading(path):
    """Seconds and peak MB of a fresh process that loads the file as a workload."""
    command = [sys.executable, "-c", LOAD_AND_REPORT, path]
    seconds, memory_mb = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    print(f"{path.stat().st_size / 1e6:.0f} MB loads in {seconds:.1f} s, with a peak of {memory_mb:.0f} MB")
    return memory_mb


def day(folder):
    exchanges = []
    for at in range(20):
        exchanges += agent_turns(str(at), 100, start=1500 * at, system_chars=40_000, result_chars=3000)
    log = write(folder / "day.jsonl", exchanges)
    print(f"The client sent {sum(entry.chars for entry in log.entries) / 1e6:.0f} MB of text.")
    return loading(folder / "day.jsonl") < MOST_MEMORY_MB


def sharegpt(folder):
    chance, path = random.Random(0), folder / "sharegpt.json"
    values = [text.prose(str(at), chance.randint(50, 2000)) + chance.choice(" é语😀") for at in range(2000)]
    with path.open("w") as file:
        file.write("[\n")
        while file.tell() < 670e6:
            turns = [{"from": side, "value": chance.choice(values)} for side in ("human", "gpt") * chance.randint(0, 7)]
            file.write(json.dumps({"id": f"{file.tell():x}_0", "conversations": turns}, indent=2) + ",\n")
        file.write('{"id": "last", "conversations": []}\n]')
    return loading(path) < MOST_MEMORY_MB


def record_session(path):
    """Record nine conversations of three turns with real llama.cpp, and return the session."""
    from tests.traffic.session import Session

    with running_llama(*DEMO_FLAGS) as url, Recorder(url, path) as recorder:
        session = Session(recorder.url, system=text.prose("system", 1500), turns=3, reply_tokens=32)
        for number, converse in enumerate((session.chat, session.responses, session.messages) * 3):  # enough to split
            converse(number)
        print(recorder.ctrl_c()[0])
    return session


def replay(folder):
    session = record_session(folder / "day.jsonl")
    workload = load(folder / "day.jsonl")
    middle, met = len(workload.prompts) // 2, True
    for half, numbers in (("search", range(middle)), ("confirmation", range(middle, len(workload.prompts)))):
        with running_llama(*DEMO_FLAGS) as url, HttpProbes(url, ProbeOptions((workload,))) as probes:
            speed = joined([probes.converse(Cell(workload, 1), [number], within_s=600) for number in numbers])
        print(f"Cache hits: {session.hit_rate:.1%} in the session, {speed.cache_hit_rate:.1%} in the {half} half")
        met = met and abs(speed.cache_hit_rate - session.hit_rate) * 100 < MOST_POINTS
    return met


def main():
    benchmarks = {benchmark.__name__: benchmark for benchmark in (delay, day, sharegpt, replay)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if benchmarks[parser.parse_args().benchmark](Path(folder)) else 1)


if __name__ == "__main__":
    main()
