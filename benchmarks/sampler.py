"""The default sampler beside TPE and random search on real llama.cpp, at equal time.

    python benchmarks/sampler.py --budget 5m --seeds 3

Each study is one `autotune demo`, so the machine should be otherwise idle. The samplers take turns in a rotating order,
so that drift favours none. Options after `--` go to `autotune demo`.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

SAMPLERS = ("default", "tpe", "random")


def autotune(*words: str) -> str:
    program = shutil.which("autotune", path=Path(sys.executable).parent) or "autotune"
    done = subprocess.run([program, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`autotune {' '.join(words)}` failed:\n{done.stderr}")
    return done.stdout


def speedup_text(speedup: dict[str, float | None] | None) -> str:
    if not speedup or speedup["estimate"] is None:
        return "-"
    interval = f" ({speedup['low']:.2f}-{speedup['high']:.2f})" if speedup["low"] is not None else ""
    return f"{speedup['estimate']:.2f}{interval}"


def row(sampler: str, seed: int, shown: dict[str, Any]) -> str:
    trials, verdict = shown["trials"], shown["verdict"]
    outcomes = Counter(trial["outcome"] for trial in trials)
    chosen = next(trial["settings"] for trial in trials if trial["number"] == verdict["trial"])
    changes = " ".join(f"{name}={value}" for name, value in chosen.items() if trials[0]["settings"].get(name) != value)
    cells = [sampler, seed, len(trials), outcomes["crashed"], outcomes["damaged"], len(shown["front"])]
    return (
        "| " + " | ".join(map(str, [*cells, verdict["kind"], speedup_text(verdict["speedup"]), changes or "-"])) + " |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", default="5m", help="of each study")
    parser.add_argument("--seeds", type=int, default=3, help="studies for each sampler")
    parser.add_argument("demo_options", nargs="*")
    arguments = parser.parse_args()
    stamp = time.strftime("%m%d-%H%M%S")
    verdicts: dict[str, list[dict[str, Any]]] = {sampler: [] for sampler in SAMPLERS}
    print("| Sampler | Seed | Boots | Crashed | Damaged | Front | Verdict | Speed-up | Changes |")
    print("|---" * 9 + "|")
    for seed in range(arguments.seeds):
        for turn in range(len(SAMPLERS)):
            sampler = SAMPLERS[(seed + turn) % len(SAMPLERS)]
            name = f"samplers-{stamp}-{sampler}-{seed}"
            limits = ["--budget", arguments.budget]
            autotune(
                "demo", "--name", name, "--sampler", sampler, "--seed", str(seed), *limits, *arguments.demo_options
            )
            shown = json.loads(autotune("study", "show", name, "--json"))
            verdicts[sampler].append(shown["verdict"])
            print(row(sampler, seed, shown), flush=True)
    print()
    for sampler, found in verdicts.items():
        confirmed = [verdict["speedup"]["estimate"] if verdict["kind"] == "better" else 1.0 for verdict in found]
        mean = statistics.geometric_mean(confirmed)
        print(f"{sampler}: confirmed speed-up {mean:.2f}, as a geometric mean that counts any other verdict as 1")


if __name__ == "__main__":
    main()
