"""Are the verdicts honest? Whole simulated studies, through the real loop, against a known truth.

    python benchmarks/honesty.py --studies 200

Where no knob matters, `better` should come at most 2.5% of the time. Where knobs do matter, the 95% intervals of the
verdict should cover the truth at least 90% of the time. Exits 1 if either fails. Every figure is simulated.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

from autotune.analysis.conclusions import conclude
from autotune.models.interval import Interval
from autotune.space import METHOD

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.simulator import World, random_world, run

LIMITS = {"6 trials": {"trials": 6}, "12 trials": {"trials": 12}, "3 hours": {"budget_s": 3 * 3600}}
MOST_FALSE = 0.025
LEAST_COVERED = 0.9
TEXT_NOISE = 0.15  # owners report 9-18% a prompt


def covers(interval: Interval | None, truth: float) -> list[bool]:
    known = interval is not None and interval.low is not None and interval.high is not None
    return [interval.low <= truth <= interval.high] if known else []


def no_knob_matters(seed: int) -> World:
    """Drafts cost just what they gain. Each settings has its own acceptance on each text, the same on every boot."""
    drafts = [{METHOD: "lookup"}, {METHOD: "draft"}]
    return World(
        yields=[(part, 2.5) for part in drafts],
        gains=[(part, 1 / 2.5) for part in drafts],
        text_noise=TEXT_NOISE,
        counters=seed % 4 > 1,
        drift_per_hour=0.005 * (seed % 3 - 1),
        seed=seed,
    )


def false_betters(seeds: range, limit: dict[str, int]) -> list[bool]:
    """Every other study has plain settings too, so that a false repair counts."""
    worlds = map(no_knob_matters, seeds)
    studies = (run(world, {**world.baseline, "keys": "q8"} if world.seed % 2 else None, **limit) for world in worlds)
    return [conclude(study).verdict.kind == "better" for study in studies]


def with_real_effects(seeds: range, limit: dict[str, int]) -> dict[str, list[bool]]:
    rows: dict[str, list[bool]] = {"speed-up covered": [], "loss covered": [], "right": [], "harmful": []}
    for world in map(random_world, seeds):
        verdict = conclude(run(world, **limit)).verdict
        turn_s, loss = world.latency(verdict.settings), world.loss(verdict.settings)
        best_s = min(world.latency(s) for s in world.space.all_settings() if world.works(s) and world.loss(s) <= 2)
        harmful = loss > 4 or not world.works(verdict.settings)
        if verdict.trial:
            rows["speed-up covered"] += covers(verdict.speedup, world.latency(world.baseline) / turn_s)
            rows["loss covered"] += covers(verdict.loss, loss)
        rows["right"].append(not harmful and best_s / turn_s >= 0.97)
        rows["harmful"].append(harmful)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=100, help="for each limit and each kind of world")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.studies)
    honest = True
    for name, limit in LIMITS.items():
        rows = {"false better": false_betters(seeds, limit), **with_real_effects(seeds, limit)}
        shares = {label: statistics.fmean(row) for label, row in rows.items() if row}
        print(f"{name:10}", *(f"{label} {sum(row)}/{len(row)}" for label, row in rows.items()), sep="   ", flush=True)
        covered = [share for label, share in shares.items() if label.endswith("covered")]
        honest &= shares["false better"] <= MOST_FALSE and min(covered, default=0) >= LEAST_COVERED
    return 0 if honest else 1


if __name__ == "__main__":
    sys.exit(main())
