"""How far the probes can be trusted. Run from the repository's root, on a quiet machine:

    python -m benchmarks.probe scripted
    python -m benchmarks.probe benchy --llama-benchy VENV/bin/llama-benchy [--url URL]
    python -m benchmarks.probe steps
    python -m benchmarks.probe damage
    python -m benchmarks.probe alarms [FOLDER...]

Each prints its figures, and exits with 1 if it misses its target.
"""

import argparse
import contextlib
import functools
import http.server
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import httpx

from autotune.cells import Cell
from autotune.client import symptoms, text
from autotune.client.http import Client, run, user
from autotune.client.reply import Reply, total_rate
from autotune.records import ProbeOptions, Workload
from autotune.speed.timing import prefill_rate
from autotune.trial.http_probes import HttpProbes
from autotune.trial.sweep import sweep
from benchmarks.agents import running_vllm
from tests.support.llama import running_llama
from tests.support.scripted_server import write_shims

SOUND_TEXT = (".py", ".md", ".rst", ".json", ".yaml", ".toml", ".html", ".js", ".sh")
TOKENIZER_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama-benchy reuses connections, some of which llama.cpp has closed, and leaves those requests out in silence. So this
# runs it on fresh connections. It also keeps what each stream brought and when, for autotune to time as well.
TAPPED_BENCHY = """
import aiohttp, json, time
connector, blocks, streams = aiohttp.TCPConnector, aiohttp.StreamReader.iter_any, []
aiohttp.TCPConnector = lambda **given: connector(**{**given, "force_close": True, "keepalive_timeout": None})
async def tapped(reader):
    streams.append([])
    async for block in blocks(reader):
        streams[-1].append((time.perf_counter(), block.decode(errors="replace")))
        yield block
aiohttp.StreamReader.iter_any = tapped
from llama_benchy.__main__ import main
main()
json.dump(streams, open("streams.json", "w"))
"""


@contextlib.contextmanager
def scripted_process(script):
    """The scripted server in a process of its own, so that it shares no interpreter lock with the probe."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_shims(folder, script)
        command = [Path(folder) / "vllm", "serve", "scripted", "--port", str(port)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout if "startup complete" in line)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.kill()


def scripted(_):
    print("Scripted server, 4 tokens a chunk, with usage only at the end (the harder case)")
    print("true tokens/s  streams  measured   error")
    worst = 0.0
    for rate in (20, 50, 150, 300):
        with scripted_process({"decode_tps": rate, "chunk_tokens": 4, "usage": "final"}) as url:
            for streams in (1, 32):
                options = ProbeOptions((Workload("chat", concurrency=(streams,), time_cap_s=30),))
                (speed,) = sweep(HttpProbes(url, options), options, say=lambda _: None)
                error = speed.decode_tps / rate - 1
                worst = max(worst, abs(error))
                print(f"{rate:13}  {streams:7}  {speed.decode_tps:8.2f}  {error:+.2%}", flush=True)
    print(f"Worst error {worst:.2%}; the target is 2%.")
    return worst <= 0.02


@contextlib.contextmanager
def loopback_book(folder):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    (folder / "book.txt").write_text(text.prose("book", 200_000))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/book.txt"
        server.shutdown()


def run_benchy(options, url, model, book, folder):
    """llama-benchy's decode and prefill rates, and then autotune's for the very same streams."""
    command = [Path(options.llama_benchy).absolute().with_name("python"), "-c", TAPPED_BENCHY]
    command += ["--base-url", f"{url}/v1", "--model", model, "--tokenizer", options.tokenizer, "--book-url", book]
    command += ["--pp", str(options.pp), "--tg", str(options.tg), "--exact-tg", "--runs", "3", "--no-warmup"]
    command += ["--skip-coherence", "--exit-on-first-fail", "--extra-body", "temperature=0"]
    command += ["--format", "json", "--save-result", "result.json"]
    env = {"PATH": os.defpath, "HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    result, streams = (json.loads((folder / name).read_text()) for name in ("result.json", "streams.json"))
    (row,) = result["benchmarks"]
    replies = [replayed(*pair) for pair in zip(streams, row["ttfr"]["values"], strict=True)]
    decode = [total_rate([reply]) for reply in replies]
    prefill = [prefill_rate([reply], reply.cached_tokens or 0, result["latency_ms"] / 1000) for reply in replies]
    theirs = row["tg_throughput"]["mean"], row["pp_throughput"]["mean"]
    return theirs, (statistics.fmean(decode), statistics.fmean(prefill))


def replayed(blocks, ttfr_ms):
    """The reply that autotune makes of a stream which llama-benchy received."""
    reply, rest = Reply(started=0.0), ""
    for at, block in blocks:
        *lines, rest = (rest + block).split("\n")
        for line in lines:
            if line.startswith("data: {"):
                reply.take(json.loads(line.removeprefix("data:")), at)
    reply.started = reply.responded - ttfr_ms / 1000
    return reply


def run_arena(probes, options, lengths):
    (speed,) = sweep(probes, options, say=lambda _: None)
    lengths.update(sample.prompt_tokens for sample in speed.samples)
    # Arithmetic means, as in llama-benchy's table and in ours.
    return statistics.fmean(speed.batch_tps), statistics.fmean(speed.batch_prefill_tps)


def against_engine(url, model, options, number):
    """Our reading of one reply over llama.cpp's own. Its count includes the first token, and its time does not."""
    client = Client(url, api_key=None, model=model, stall_timeout_s=120)
    reply = run(client.chat(user(text.prose(f"timed{number}", 4 * options.pp)), options.tg, ignore_eos=True))
    prefill = reply.timings["prompt_n"] / (reply.arrivals[0].at - reply.started)
    return total_rate([reply]) / reply.timings["predicted_per_second"], prefill / reply.timings["prompt_per_second"]


def benchy(options):
    if not options.tokenizer:
        from huggingface_hub import hf_hub_download

        options.tokenizer = hf_hub_download(TOKENIZER_REPOSITORY, "tokenizer.json")
    options.tokenizer = Path(options.tokenizer).absolute()
    arena = ProbeOptions(
        (Workload("arena", (1,), (0,), options.pp, options.tg, time_cap_s=120),), quick=True, temperature=0
    )
    ratios, lengths = defaultdict(list), Counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        loopback_book(Path(scratch)) as book,
        # llama-benchy counts the template's cached opening as prefilled, which is 7% of so short a prompt.
        contextlib.nullcontext(options.url) if options.url else running_llama("-np", "1", "--no-cache-prompt") as url,
    ):
        probes, model = HttpProbes(url, arena), httpx.get(f"{url}/v1/models").json()["data"][0]["id"]
        tools = [
            ("ours", lambda: run_arena(probes, arena, lengths)),
            ("theirs", lambda: run_benchy(options, url, model, book, Path(scratch))),
        ]
        for number in range(options.rounds):
            found = {name: step() for name, step in (tools if number % 2 else reversed(tools))}
            theirs, retimed = found["theirs"]
            for rival, ours in (("llama-benchy", found["ours"]), ("llama-benchy on its own streams", retimed)):
                ratios[rival].append([a / b for a, b in zip(ours, theirs, strict=True)])
            if not options.url:
                ratios["the engine's timings"].append(against_engine(url, model, options, number))
            shown = ["decode {:.1f}, prefill {:.0f}".format(*rates) for rates in (found["ours"], theirs)]
            print(f"round {number + 1}: autotune {shown[0]}; llama-benchy {shown[1]}", flush=True)
    print(f"Of autotune's prompts of {options.pp} tokens, so many had each length: {dict(lengths)}.")
    errors = []
    for rival, rows in ratios.items():
        decode, prefill = (statistics.geometric_mean(column) - 1 for column in zip(*rows, strict=True))
        errors += [decode, prefill]
        spreads = [statistics.stdev(column) / len(column) ** 0.5 for column in zip(*rows, strict=True)]
        print(f"Against {rival}: decode {decode:+.1%}, prefill {prefill:+.1%}; the target is 5%.")
        print("  Their standard errors are {:.1%} and {:.1%}.".format(*spreads))
    return max(map(abs, errors)) <= 0.05


def steps(_):
    """Steps as they are counted on a vLLM with default flags, against the figures that this one gives in each reply."""
    flags = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3})]
    flags += ["--per-request-spec-decode-metrics", "summary"]
    told, own_steps = [], Reply.steps.fget

    def withheld(reply):
        told.append((own_steps(reply), reply.completion_tokens - reply.speculation["num_accepted_draft_tokens"]))

    with tempfile.TemporaryDirectory() as folder, running_vllm(Path(folder, "vllm.log"), *flags) as url:
        # vLLM's CPU kernels for speculation are right only when it is greedy.
        probes = HttpProbes(url, ProbeOptions(quick=True, temperature=0), speculates=True)
        with mock.patch.object(Reply, "steps", property(withheld)):
            speed = probes.converse(Cell(Workload("code", prompt_tokens=160, max_tokens=32), 6), range(6), within_s=240)
    lengths = {sample.prompt_tokens for sample in speed.samples}
    counted, (exact, least) = sorted(sample.steps for sample in speed.samples), zip(*sorted(told), strict=True)
    print(f"Prompts of 160 tokens had {lengths}. Steps of each reply of 32 tokens, at 6 streams: {counted}.")
    print(f"With vLLM's own figures they are {exact}; tokens less accepted drafts are {least}.")
    # vLLM also counts as accepted the up to 3 drafts that lie past the end of a reply.
    return lengths <= {158, 159, 160} and all(
        0 <= ours - theirs <= 3 for ours, theirs in zip(counted, least, strict=True)
    )


def trial(options, flags, reference=(), reading=None):
    """A batch, the checks, the teacher-forced reading and fidelity on a fresh boot, in a study's order."""
    probing = ProbeOptions(quality="fidelity", quick=not options.full)
    with running_llama("-c", "2048", "-np", "1", *flags) as url:
        probes = HttpProbes(url, probing, speculates=False, reference=reference, reference_divergence=reading)
        flaws = probes.converse(Cell(Workload("mixed"), 1), [0], within_s=120).flaws
        checks, divergence = probes.checks(), probes.divergence(10_000)
        suite = probes.choose_suite(checks)
        return flaws, checks, divergence, probes.items(suite, suite.items), suite


def damage(options):
    _, checks, reading, reference, suite = trial(options, ())
    firm = {check.name for check in checks if check.passed and not check.shaky}
    print(f"The baseline firmly passes: {', '.join(sorted(firm))}. The limit on loss is {suite.max_loss}.")
    print(f"Its own noise is a KL of {reading.kl:.4f}, and it read {reading.positions} positions.")

    def alarms(label, *flags):
        began = time.monotonic()
        flaws, found, divergence, items, _ = trial(options, flags, reference, reading)
        quality = suite.pool(item.score for item in items)
        raised = [check.name for check in found if check.passed is False and check.name in firm]
        raised += [f"replies {flaw.kind}" for flaw in flaws if not flaw.natural]
        raised += ["quality"] * (100 - quality > suite.max_loss)
        figures = f"quality {quality:6.2f}  KL {divergence.kl:.4f}  {time.monotonic() - began:3.0f} s"
        print(f"{label:20}{figures}  alarms: {', '.join(raised) or 'none'}", flush=True)
        return raised

    separated = not alarms("q8_0 keys", "-ctk", "q8_0")
    separated &= "quality" in alarms("q4_0 keys", "-ctk", "q4_0")
    false_alarms = sum(bool(alarms(f"baseline, boot {boot + 1}")) for boot in range(options.boots))
    print(f"q8_0 keys pass and q4_0 keys fail: {separated}. False alarms: {false_alarms} in {options.boots} boots.")
    return separated and not false_alarms


def false_alarms(options):
    """Passages of sound files stand in for replies, each with the text before it as its prompt."""
    chance, kinds = random.Random(0), Counter()
    files = [path for folder in options.folders for path in sorted(folder.rglob("*")) if path.suffix in SOUND_TEXT]
    for path in chance.choices([path for path in files if path.is_file()], k=options.passages):
        source = path.read_text(encoding="utf-8", errors="ignore")
        start = source.rfind("\n", 0, chance.randrange(len(source) + 1)) + 1
        passage = source[start:].lstrip()[: chance.randrange(80, 1600)]
        kind = symptoms.symptom(passage, source[max(0, start - 2000) : start])
        kinds[kind] += 1
        if kind and options.show:
            print(f"{path}: {kind}: {passage[-200:]!r}")
    del kinds[None]
    unnatural = sum(count for kind, count in kinds.items() if kind not in symptoms.NATURAL)
    print(f"Of {options.passages} passages: {dict(kinds)}")
    print(f"{unnatural / options.passages:.2%} show a flaw that could fail a trial by itself; the target is 0.2%.")
    return unnatural <= 0.002 * options.passages


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("scripted", help="against a known rate").set_defaults(run=scripted)
    commands.add_parser("steps", help="each reply's steps in a wide batch, on real vLLM").set_defaults(run=steps)
    command = commands.add_parser("benchy", help="against llama-benchy and llama.cpp's own timings")
    command.add_argument("--llama-benchy", required=True, help="its executable, in a virtual environment of its own")
    command.add_argument("--url", help="a server that is running, without /v1, in place of llama.cpp")
    command.add_argument("--tokenizer", help=f"tokenizer.json of {TOKENIZER_REPOSITORY}; fetched if not given")
    for name, default in (("--rounds", 20), ("--pp", 384), ("--tg", 96)):
        command.add_argument(name, type=int, default=default)
    command.set_defaults(run=benchy)
    command = commands.add_parser("damage", help="q4_0 against q8_0 keys, and the baseline against itself")
    command.add_argument("--boots", type=int, default=20)
    command.add_argument("--full", action="store_true", help="full probes instead of quick ones")
    command.set_defaults(run=damage)
    command = commands.add_parser("alarms", help="how often sound code, prose and data are taken for broken replies")
    command.add_argument("folders", nargs="*", type=Path, default=[Path(sysconfig.get_path("purelib"))])
    command.add_argument("--passages", type=int, default=5000)
    command.add_argument("--show", action="store_true", help="print each one")
    command.set_defaults(run=false_alarms)
    options = parser.parse_args()
    sys.exit(0 if options.run(options) else 1)


if __name__ == "__main__":
    main()
