"""Whether real vLLM samples a replay as it sampled the coding agents that were recorded. From the repository's root:

    python -m benchmarks.agents FOLDER --claude PATH --codex PATH

Each agent gets a scratch home and a short system prompt, and is set up in the file that `autotune record` names.
vLLM logs the sampling of each request. Exits with 1 if that differs.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from autotune.cells import Cell, describe_errors, joined
from autotune.records import ProbeOptions, Workload
from autotune.trial.http_probes import HttpProbes
from tests.support.vllm import ENVIRONMENT, MODEL, vllm_prefix
from tests.traffic.support import Recorder, load

SYSTEM = "You are a coding agent. Be brief."
QUESTIONS = ("What does a Makefile do?", "And a linker?")
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "max_new_tokens": 6}
SAMPLING = re.compile(r"\b(temperature|top_p|top_k|min_p|seed|\w+_penalty)=([^,]+)")


@contextlib.contextmanager
def running_vllm(log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [vllm_prefix() / "bin/vllm", "serve", MODEL, "--served-model-name", "smol", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "512M"]
    env, url = {**os.environ, **ENVIRONMENT, "HF_HUB_OFFLINE": "1"}, f"http://127.0.0.1:{port}"
    with (
        log.open("w") as file,
        subprocess.Popen([*command, *flags], env=env, stdout=file, stderr=file, process_group=0) as server,
    ):
        try:
            while "startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-2000:]
                time.sleep(1)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # with its engine; a busy vLLM may not end on SIGTERM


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
    """Return how many requests vLLM logged, and each distinct sampling among them."""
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
    probes = HttpProbes(url, ProbeOptions((workload,), quick=True), speculates=False)
    probes.converse(Cell(Workload("chat", max_tokens=4), 1), [0], within_s=120)  # its own first requests are greedy
    numbers = range(len(workload.prompts))
    replayed, speed = logged_during(
        lambda: joined([probes.converse(Cell(workload, 1), [n], within_s=120) for n in numbers])
    )
    print(f"{agent.__name__}: live {live}\n{agent.__name__}: replayed {replayed}", *describe_errors(speed), sep="\n")
    is_native = not any(error.kind == "converted" for error in speed.errors)
    return live[1] == replayed[1] and is_native and all(ending.result == "served" for ending in speed.endings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one, for the recordings and vLLM's log")
    for agent in (claude, codex):
        parser.add_argument(f"--{agent.__name__}", metavar="PATH", help="its executable")
    programs = vars(parser.parse_args())
    programs["folder"].mkdir()
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-log-requests"]
    flags += ["--override-generation-config", json.dumps(DEFAULTS)]
    with running_vllm(log := programs["folder"].resolve() / "vllm.log", *flags) as url:
        agents = [agent for agent in (claude, codex) if programs[agent.__name__]]
        results = [replays_alike(agent, programs[agent.__name__], url, log) for agent in agents]
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
