"""Whether real vLLM samples a replay as it sampled the coding agents that were recorded. From the repository's root:

    python -m benchmarks.agents --claude PATH --codex PATH

Each agent gets a scratch home and a short system prompt, and is set up in the file that `autotune record` names.
vLLM logs the sampling of each request. The same boot checks prompt lengths, and each reply's steps in a wide batch.
Exits with 1 if anything differs.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx

from autotune.cells import Cell, describe_errors, joined
from autotune.client.reply import Reply
from autotune.records import ProbeOptions, Workload
from autotune.trial.http_probes import HttpProbes
from tests.support.vllm import ENVIRONMENT, MODEL, vllm_prefix
from tests.traffic.support import Recorder, load

SYSTEM = "You are a coding agent. Be brief."
QUESTIONS = ("What does a Makefile do?", "And a linker?")
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "max_new_tokens": 32}
SAMPLING = re.compile(r"\b(temperature|top_p|top_k|min_p|seed|\w+_penalty)=([^,]+)")


@contextlib.contextmanager
def running_vllm(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [vllm_prefix() / "bin/vllm", "serve", MODEL, "--served-model-name", "smol", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "512M"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-log-requests"]
    command += ["--override-generation-config", json.dumps(DEFAULTS), "--per-request-spec-decode-metrics", "summary"]
    command += ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3})]
    env, url = {**os.environ, **ENVIRONMENT, "HF_HUB_OFFLINE": "1"}, f"http://127.0.0.1:{port}"
    with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as server:
        try:
            while "startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-2000:]
                time.sleep(1)
            httpx.get(f"{url}/health").raise_for_status()
            yield url
        finally:
            server.terminate()


def run_in(home, command, **variables):
    env = {"PATH": os.defpath, "HOME": str(home), **variables}
    subprocess.run(command, env=env, cwd=home, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=120)


def claude(program, url, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": url}}))
    quiet = dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1")
    for at, question in enumerate(QUESTIONS):
        command = [program, "-p", question, "--model", "smol", "--system-prompt", SYSTEM, "--tools", "Read"]
        run_in(
            home, command + ["--continue"] * at, ANTHROPIC_API_KEY="none", CLAUDE_CODE_MAX_OUTPUT_TOKENS="2000", **quiet
        )


def codex(program, url, home):
    (home / ".codex").mkdir()
    (home / "system.md").write_text(SYSTEM)
    (home / ".codex/config.toml").write_text(
        f'model = "smol"\nmodel_provider = "spark"\nmodel_instructions_file = "{home}/system.md"\n'
        'check_for_update_on_startup = false\nweb_search = "disabled"\n[analytics]\nenabled = false\n'
        f'[model_providers.spark]\nname = "spark"\nbase_url = "{url}/v1"\n'
    )
    for at, question in enumerate(QUESTIONS):
        run_in(home, [program, "exec", "--skip-git-repo-check", *["resume", "--last"] * at, question])


def samplings(lines):
    """The distinct sampling of the requests that vLLM logged for an agent's protocol, and how many there were."""
    logged = [line for line in lines if "SamplingParams(" in line]
    return len(logged), {" ".join(map("=".join, SAMPLING.findall(line))) for line in logged}


def replays_alike(agent, program, url, log):
    home = log.with_name(agent.__name__)
    home.mkdir()

    def logged_during(work):
        start = len(log.read_text())
        result = work()
        return samplings(log.read_text()[start:].splitlines()), result

    with Recorder(url, home / "day.jsonl") as recorder:
        live, _ = logged_during(lambda: agent(program, recorder.url, home))
        print(recorder.ctrl_c()[0])
    workload = load(home / "day.jsonl")
    probes = HttpProbes(url, ProbeOptions((workload,), quick=True), speculates=True)
    probes.converse(Cell(Workload("chat", max_tokens=4), 1), [0], within_s=120)  # its own first requests are greedy
    numbers = range(len(workload.prompts))
    replayed, speed = logged_during(
        lambda: joined([probes.converse(Cell(workload, 1), [n], within_s=120) for n in numbers])
    )
    print(f"{agent.__name__}: live {live}\n{agent.__name__}: replayed {replayed}", *describe_errors(speed), sep="\n")
    is_native = not any(error.kind == "converted" for error in speed.errors)
    return live[1] == replayed[1] and is_native and all(ending.result == "served" for ending in speed.endings)


def counts_exactly(url):
    """Steps by chunks, as on a server with default flags, against those that this server gives in each reply."""
    told = []
    own_steps = Reply.steps.fget
    probes = HttpProbes(url, ProbeOptions(quick=True, temperature=0), speculates=True)
    cell = Cell(Workload("code", prompt_tokens=128, max_tokens=32), 6)
    exact = probes.converse(cell, range(6), within_s=200)
    with mock.patch.object(Reply, "steps", property(lambda reply: told.append(own_steps(reply)))):
        by_chunks = probes.converse(cell, range(6, 12), within_s=200)
    lengths = {sample.prompt_tokens for sample in (*exact.samples, *by_chunks.samples)}
    steps = sorted(sample.steps for sample in by_chunks.samples)
    print(f"Prompts of 128 tokens had {lengths}. Steps by chunks {steps}, by vLLM's figures {sorted(told)}.")
    return lengths == {128} and steps == sorted(told)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for agent in (claude, codex):
        parser.add_argument(f"--{agent.__name__}", metavar="PATH", help="its executable")
    programs = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder, running_vllm(log := Path(folder, "vllm.log")) as url:
        agents = [agent for agent in (claude, codex) if programs[agent.__name__]]
        results = [replays_alike(agent, programs[agent.__name__], url, log) for agent in agents]
        results.append(counts_exactly(url))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
