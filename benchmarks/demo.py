"""Does the demo reach the same verdict each time? Run from the repository's root, on a quiet machine:

    python -m benchmarks.demo [--runs 5] [--recorded] [--keep FOLDER]

It prints a table row for each run, and exits with 1 if any ends `unconfirmed`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.record import record_session


def row(study, seconds):
    verdict, baseline = study["verdict"], study["trials"][0]["settings"]
    changes = [f"{knob}={value}" for knob, value in verdict["settings"].items() if baseline.get(knob) != value]
    turns = [f"{verdict[side]['latency_ms'] / 1000:.2f} s" for side in ("after", "before")]
    gains = [f"{100 * (ratio - 1):.0f}" for ratio in verdict["speedup"].values() if ratio]
    cells = [
        f"{len(study['trials'])}, in {seconds // 60:.0f} min {seconds % 60:.0f} s",
        f"`{verdict['kind']}`",
        ", ".join(changes) or "none",
        " instead of ".join(turns) if changes else turns[1],
        "{}% ({} to {})".format(*gains) if changes and len(gains) == 3 else "",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--recorded", action="store_true", help="record a session first, and tune for that")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the studies")
    options, kinds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "autotune", "demo", "--json"]
        if options.recorded:
            record_session(folder / "day.jsonl")
            command += ["--workload", folder / "day.jsonl"]
        for number in range(options.runs):
            began = time.monotonic()
            ended = subprocess.run([*command, "--storage", folder / f"{number}.db"], stdout=subprocess.PIPE, check=True)
            study = json.loads(ended.stdout)
            kinds.append(study["verdict"]["kind"])
            print(row(study, time.monotonic() - began), flush=True)
    sys.exit("unconfirmed" in kinds)


if __name__ == "__main__":
    main()
