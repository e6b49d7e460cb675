"""What does the search pick, if every boot answers with what an owner measured on a GB10?

    python benchmarks/replay.py FOLDER

FOLDER holds `agent_replay_grid.csv`, `agent_replay_requests.csv` and `token_count_sweeps.csv`; docs/benchmarks.md
credits them. The tables hold one run of each settings and no quality, so every boot repeats it, and no suite runs.
"""

from __future__ import annotations

import argparse
import csv
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from search import run_study

from autotune.analysis.conclusions import conclude
from autotune.models.figures import grouped
from autotune.space import METHOD, TOKENS, Settings, describe

BOOT_S, BUDGET_S = 300.0, 2 * 3600.0
SWEEP_REPLY_TOKENS = 300


class Replay:
    """A Spark, and its one server, that answer from a table."""

    streams, seats = 1, 1

    def __init__(self, baseline: Settings, turn: Callable[[Settings, int], dict[str, Any]]) -> None:
        self.clock, self.baseline, self.plain, self._turn = 0.0, baseline, baseline, turn

    def is_compiled(self, settings: Settings) -> bool:
        return True

    def boot(self, settings: Settings, *, fast_loader: bool) -> Replay:
        self.clock, self._settings = self.clock + BOOT_S, settings
        return self

    def converse(self, conversations: Sequence[int]) -> list[SimpleNamespace]:
        usual = {"cached_tokens": 0, "steps": None, "acceptance": (), "sound": True}
        turns = [SimpleNamespace(conversation=n, **usual | self._turn(self._settings, n)) for n in conversations]
        self.clock += sum(turn.ttft_s + turn.decode_s for turn in turns)
        return turns

    def divergence(self, positions: int) -> float:
        return 0.0


def pick(spark: Replay, knobs: dict[str, Any], tokens: dict[str, Any], conversations: int) -> tuple[Settings, str]:
    model = SimpleNamespace(KNOBS=knobs, TOKENS=tokens, SCENARIOS=0, CONVERSATIONS=conversations, Crash=LookupError)
    study = run_study(spark, model, BUDGET_S, 0)
    verdict = conclude(study).verdict
    return verdict.settings, f"{verdict.kind}, {len(study.trials)} boots"


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def grid(folder: Path) -> None:
    """From each of the grid's settings in turn."""
    requests = grouped(rows_of(folder / "agent_replay_requests.csv"), lambda row: row["run"])
    cells = {(r["body"], r["head"], r["method"]): requests[r["run"]] for r in rows_of(folder / "agent_replay_grid.csv")}
    runs = {cell: sorted(rows, key=lambda row: row["context"]) for cell, rows in cells.items()}
    length = statistics.fmean(int(row["reply_tokens"]) for rows in runs.values() for row in rows)
    turn_s = {
        cell: statistics.fmean(float(r["ttft_s"]) + length / float(r["decode_tps"]) for r in rows)
        for cell, rows in runs.items()
    }
    names = ("body", "head", METHOD)

    def turn(settings: Settings, number: int) -> dict[str, Any]:
        row = runs[tuple(settings[name] for name in names)][number]
        tokens = int(row["reply_tokens"])
        timings = {"ttft_s": float(row["ttft_s"]), "decode_s": tokens / float(row["decode_tps"])}
        return {"prompt_tokens": int(row["context_tokens"]), "reply_tokens": tokens, **timings}

    knobs = {name: list(dict.fromkeys(cell[at] for cell in runs)) for at, name in enumerate(names)}
    print(f"The grid's shortest turn is {min(turn_s.values()):.1f} s, at {length:.0f} reply tokens.")
    for cell in runs:
        spark = Replay(dict(zip(names, cell, strict=True)), turn)
        settings, how = pick(spark, knobs, {}, min(map(len, runs.values())))
        picked = turn_s[tuple(settings[name] for name in names)]
        print(f"  from {turn_s[cell]:4.1f} s to {picked:4.1f} s   {describe(settings)}   ({how})")


def sweep(name: str, rows: Sequence[dict[str, str]]) -> None:
    """From the fewest tokens that it has."""
    by_count, method = {int(row["k"]): row for row in rows}, rows[0]["method"]
    rates = {count: float(row["decode_tps"]) for count, row in by_count.items()}

    def turn(settings: Settings, number: int) -> dict[str, Any]:
        row = by_count[settings.get(TOKENS, 0)]
        per_step = 1.0 if row["k"] == "0" else float(row["tokens_per_step"] or 0)
        timings = {"ttft_s": 0.1, "decode_s": SWEEP_REPLY_TOKENS / float(row["decode_tps"])}
        counters = {
            "steps": SWEEP_REPLY_TOKENS / per_step if per_step else None,
            "acceptance": tuple(map(float, row["acceptance_by_position"].split())),
        }
        return {"prompt_tokens": 100, "reply_tokens": SWEEP_REPLY_TOKENS, **timings, **counters}

    baseline = {METHOD: method, TOKENS: min(rates)} if min(rates) else {METHOD: "none"}
    knobs = {METHOD: list(dict.fromkeys([baseline[METHOD], method]))}
    settings, how = pick(Replay(baseline, turn), knobs, {method: [count for count in rates if count]}, 400)
    count, best = settings.get(TOKENS, 0), max(rates, key=rates.__getitem__)
    print(
        f"{name:22} picks {count:2} of {len(rates)}; the best is {best:2}; {rates[count] / rates[best]:.1%}   ({how})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    grid(folder)
    for name, rows in grouped(rows_of(folder / "token_count_sweeps.csv"), lambda row: row["sweep"]).items():
        sweep(name, rows)


if __name__ == "__main__":
    main()
