"""Does `--from` halve the time of a re-tune? Simulated studies after a small change, with and without the earlier one.

    python benchmarks/retune.py --hours 4 --seeds 50

Every figure is simulated.
"""

from __future__ import annotations

import argparse
import random
from typing import Any

import score
import spark_model as model
from search import run_study, tune

from autotune.analysis.lessons import lessons_from

DRIFT = 0.03  # of each effect on speed
NEW_SEEDS = 1_000_000  # added to a seed, for a new image's noise and text


def after_a_new_image(seed: int) -> Any:
    """The same owner and recipe. Every effect moves a little, one crash is cured, and replies are worded otherwise."""
    truth, rng = model.Truth(seed), random.Random(f"new image {seed}")
    for gains in (truth.step_gain, truth.prefill_gain):
        gains.update({rule: gain * rng.lognormvariate(0, DRIFT) for rule, gain in gains.items()})
    for method, (first, decay, fixed, per_token) in truth.drafting.items():
        truth.drafting[method] = (first * rng.lognormvariate(0, DRIFT), decay, fixed, per_token)
    if truth.crashes:
        del truth.crashes[rng.choice(list(truth.crashes))]
    truth.seed += NEW_SEEDS
    truth.best_latency = min(truth.latency(one) for one in truth.all_settings() if truth.is_sound(one))
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hours", type=float, default=4, help="of the first study")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    public, whole_s = score.public_part(model), arguments.hours * 3600
    rows: dict[str, list[score.Marks]] = {}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        lessons = lessons_from(run_study(model.Spark(model.Truth(seed), seed), public, whole_s, seed))
        truth = after_a_new_image(seed)
        for name, budget_s, known in (
            ("afresh, in the same time", whole_s, None),
            ("afresh, in half the time", whole_s / 2, None),
            ("--from, in half the time", whole_s / 2, lessons),
        ):
            spark = model.Spark(truth, truth.seed)
            verdict = tune(spark, public, budget_s, seed, lessons=known)
            rows.setdefault(name, []).append(score.judge(truth, *verdict, late=spark.clock > budget_s))
    for name, verdicts in rows.items():
        counts = (f"{mark} {sum(row[mark] for row in verdicts)}" for mark in ("settled", "right", "harmful"))
        print(name, *counts, f"of {len(verdicts)}", sep="   ")


if __name__ == "__main__":
    main()
