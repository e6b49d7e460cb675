"""What autotune survives and what it costs, measured through the real command on the tests' scripted server.

Run from the repository's root: python -m benchmarks.robustness {kills,workers,cost}
"""

from __future__ import annotations

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from autotune.records import Study
from autotune.space import key_of
from tests.support.images import docker_client, scripted_image
from tests.support.owner import AS_PROCESS, BRIEF, RECIPE, Owner, finish, wait_until
from tests.support.postgres import running_postgres
from tests.support.sshd import ALIASES, running_sshd

START = ("study", "start", "recipe.yaml", *BRIEF, "--name", "bench")
WIDE_SPACE = """\
kv_cache_dtype: [auto, fp8_e4m3]
prefix_caching: [false, true]
speculative_method: {none: , mtp: {num_speculative_tokens: {low: 1, high: 4}}}
--max-num-seqs: {low: 4, high: 64, step: 4}
--max-num-batched-tokens: {low: 2048, high: 32768, step: 2048}
"""


def doubled(study: Study) -> int:
    searched = Counter(key_of(t.settings) for t in study.trials if t.purpose == "search" and t.outcome != "interrupted")
    return sum(count - 1 for count in searched.values())


def leftovers(owner: Owner, study: Study | None) -> int:
    with suppress(AssertionError):
        wait_until(lambda: not owner.processes(), 5)
    docker = docker_client()
    containers = docker.containers.list(all=True, ignore_removed=True) if docker and study else []
    return len(owner.processes()) + sum(study.uid in "".join(c.labels.values()) for c in containers)


def kills(owner: Owner, arguments: argparse.Namespace) -> None:
    """kill -9 at a uniformly random moment after each start. `stop` follows half of them, and `resume` all."""
    rng = random.Random(arguments.seed)
    if arguments.launcher == "docker":
        owner.write("recipe.yaml", RECIPE.replace("acme-node", scripted_image()).replace("acme/tiny", "/workspace"))
    finished, seen, lost, left, moments = {}, 0, 0, 0, Counter()
    for _ in range(arguments.count):
        words = ("study", "resume") if owner.study() else (*START, "--trials", 10_000, "--launcher", arguments.launcher)
        running = owner.spawn(*words)
        time.sleep(rng.uniform(0, arguments.within))
        assert running.poll() is None, finish(running)
        running.kill()
        running.wait()
        if not (study := owner.study()):
            moments["before the study was stored"] += 1
            continue
        cut_short = len(study.trials) > seen and study.trials[-1].outcome == "interrupted"
        moments[f"in a trial's {study.trials[-1].phase}" if cut_short else "outside a trial"] += 1
        seen = len(study.trials) if study.reference else 0
        lost += sum(study.trials[number] != trial for number, trial in finished.items())
        finished |= {trial.number: trial for trial in study.trials if trial.outcome != "interrupted"}
        if rng.random() < 0.5:
            owner.run("study", "stop")
            left += leftovers(owner, study)
    owner.run("study", "resume", "--trials", owner.study().boots + 1)
    study = owner.study()
    print(f"{arguments.count} kills with the {arguments.launcher} launcher: {dict(moments)}")
    print(f"outcomes {dict(Counter(trial.outcome for trial in study.trials))}, state {study.state}")
    print(f"finished trials lost or changed {lost}, doubled {doubled(study)}")
    print(f"processes and containers left after stop or the last resume {left + leftovers(owner, study)}")


def workers(owner: Owner, arguments: argparse.Namespace) -> None:
    """Each worker has a home of its own, as on four machines, so only its heartbeat shows that it lives."""
    owner.script(decode_tps=300)
    remote = {"PATH": owner.env["PATH"], "AUTOTUNE_LOCK_DIR": owner.locks}
    with running_sshd(owner.folder / "sshd", **remote) as sshd, running_postgres() as url:
        owner.env["PATH"], where = sshd.path, {"name": "bench", "storage": url}
        running = [
            owner.spawn(*START, *AS_PROCESS, "--storage", url, "--host", ALIASES[0], "--trials", arguments.count)
        ]
        owner.wait_for_trial(0, **where)
        for host in ALIASES[1:]:
            home = {"AUTOTUNE_HOME": str(owner.folder / host)}
            running.append(owner.spawn("study", "resume", "bench", "--storage", url, "--host", host, env=home))
        wait_until(
            lambda: any(t.host == ALIASES[0] and t.boot and not t.outcome for t in owner.study(**where).trials[10:])
        )
        running[0].kill()
        for survivor in running[1:]:
            finish(survivor)
        owner.run("study", "stop", "--storage", url)
        study = owner.study(**where)
        print(f"{len(running)} workers, one killed: {dict(Counter(trial.host for trial in study.trials))}")
        print(f"outcomes {dict(Counter(trial.outcome for trial in study.trials))}, state {study.state}")
    print(f"doubled {doubled(study)}, left running {leftovers(owner, study)}")


def memory_mb(owner: Owner) -> float:
    """The proportional set size of autotune's own processes: the command, its agent and the MLflow mirror."""
    total_kb = 0
    for pid in owner.processes():
        with suppress(OSError, IndexError):
            if b"scripted_server" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                total_kb += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total_kb * 1024 / 1e6


def cost(owner: Owner, arguments: argparse.Namespace) -> None:
    """A trial's cost is the time from its start to the next one's, less its probes; the stand-in's boot is in it."""
    owner.script(decode_tps=4000)  # much faster, and a reply comes in one burst that cannot be timed
    began = time.time()
    running = owner.spawn(*START, *AS_PROCESS, "--trials", arguments.count, "--json")
    memory = []
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(finish, running)
        while not ended.done():
            memory.append((time.time(), memory_mb(owner)))
            time.sleep(1)
        ended.result()
    trials = owner.study().trials
    print(f"{len(trials)} trials; {trials[0].started_at - began:.1f} s before the first", end=" ")
    print(f"and {time.time() - trials[-1].ended_at:.1f} s after the last")
    for end in sorted({50, len(trials) // 2, len(trials)}):
        window = trials[max(0, end - 26) : end]
        own_s = [
            after.started_at - trial.started_at - sum(s for phase, s in trial.spent_s.items() if phase != "boot")
            for trial, after in itertools.pairwise(window)
        ]
        peak = max(mb for at, mb in memory if window[0].started_at <= at <= window[-1].ended_at)
        print(f"the 25 trials up to {end}: {statistics.fmean(own_s):.2f} s each, peak {peak:.0f} MB")
    print(f"peak of the whole run, the last sync included: {max(mb for _, mb in memory):.0f} MB")
    for words in (("--help",), ("study", "status")):
        print(f"autotune {' '.join(words)}: {statistics.median(timed(owner, words) for _ in range(9)):.2f} s")


def timed(owner: Owner, words: tuple[str, ...]) -> float:
    began = time.perf_counter()
    owner.run(*words)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command, count in ((kills, 100), (workers, 40), (cost, 500)):
        sub = commands.add_parser(command.__name__, help=command.__doc__)
        sub.add_argument("--count", type=int, default=count, help="kills, or trials")
        sub.set_defaults(command=command)
        if command is kills:
            sub.add_argument("--launcher", choices=["process", "docker"], default="docker")
            sub.add_argument("--within", type=float, default=8.0, help="seconds from a start to its latest kill")
            sub.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(Owner(folder, mlflow=arguments.command is cost)) as owner:
        owner.write("space.yaml", WIDE_SPACE)
        arguments.command(owner, arguments)


if __name__ == "__main__":
    main()
