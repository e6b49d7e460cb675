"""What does each rule of the search earn? Whole simulated studies with one rule switched off, on paired seeds.

    python benchmarks/rules.py --hours 2 --seeds 100 [RULE...]

Every figure is simulated.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
from contextlib import nullcontext
from typing import Any
from unittest import mock

import score
import spark_model
from search import tune

# What switches each rule off: the name that holds it, and a value that does nothing.
RULES: dict[str, tuple[str, Any]] = {
    "side-by-side": ("search.policy.SUITE_WIDTH", 1),
    "wide-batches": ("search.policy.WIDTHS", (1, 1)),
    "fast-loader": ("search.loader._HURRIED", ()),
    "compile-cost": ("analysis.costs.Costs.trials_s", lambda _, many: [1.0] * len(many)),
    "boots-for-small-gains": ("search.policy.SHOWING_SHARE", 0.0),
    "boots-for-long-studies": ("search.policy.TIMED_TRIALS_FOR_FRESH", (4,)),
    "doubt": ("search.policy.DOUBT", 0.0),
    "noise-price": ("analysis.criteria.NOISE_PRICE", 0.0),
    "search-drafts": ("search.racing.Race.may_be_best", False),
    "divergence": ("analysis.scoring.Scoring.divergences", None),
    "interactions": ("models.priors.PAIR_SHARE", 1e-9),
}


def marks(rule: str | None, truths: list[Any], hours: float) -> list[score.Marks]:
    """Score a study of each owner, and add by how many percent its pick is slower than the best, up to 20."""
    found = []
    with mock.patch(f"autotune.{RULES[rule][0]}", RULES[rule][1]) if rule else nullcontext():
        for truth in truths:
            spark, seed = spark_model.Spark(truth, truth.seed), random.Random(truth.seed).getrandbits(31)
            pick, kind, interval = tune(spark, score.public_part(spark_model), hours * 3600, seed)
            gap = 100 * (truth.latency(pick) / truth.best_latency - 1) if truth.is_sound(pick) else math.inf
            found.append(
                score.judge(truth, pick, kind, interval, late=spark.clock > hours * 3600) | {"gap": min(gap, 20)}
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=", ".join(RULES))
    parser.add_argument("--hours", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    truths = [spark_model.Truth(arguments.first_seed + seed) for seed in range(arguments.seeds)]
    whole = marks(None, truths, arguments.hours)
    for rule in (None, *(arguments.rules or RULES)):
        found = marks(rule, truths, arguments.hours) if rule else whole
        counts = (f"{name} {sum(row[name] for row in found):3}" for name in ("settled", "right", "harmful"))
        changes = [own["gap"] - full["gap"] for own, full in zip(found, whole, strict=True)]
        gap = (
            f"gap {statistics.fmean(changes):+.2f} +- {statistics.stdev(changes) / math.sqrt(len(changes)):.2f} points"
        )
        print(f"without {rule or 'none':14}", *counts, gap, sep="   ", flush=True)


if __name__ == "__main__":
    main()
