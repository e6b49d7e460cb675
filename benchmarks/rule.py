"""What does each rule of the search earn? Whole simulated studies with one rule switched off, on paired seeds.

    python benchmarks/rule.py FOLDER --hours 2 --seeds 60 [RULE...]

FOLDER holds the simulator, `spark_model.py`, and its scorer, `score.py`. Every figure is simulated.
"""

from __future__ import annotations

import argparse
import importlib
import math
import random
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from search import tune

# What switches each rule off: the name that holds it, and a value that does nothing.
RULES: dict[str, tuple[str, Any]] = {
    "factors": ("analysis.timing.has_factors", lambda *_: False),
    "new-text": ("search.conversations.has_factors", lambda *_: False),
    "divergence": ("analysis.scoring.Scoring.divergences", None),
    "risk-price": ("analysis.criteria.RISK_PRICE", 0.0),
    "burst": ("search.policy.BURST_FRAILTY", 1.0),
    "audit": ("search.policy.AT_STAKE", 0.0),
    "incumbency": ("analysis.criteria.INCUMBENCY", 0.0),
}


@contextmanager
def without(rule: str | None) -> Iterator[None]:
    if rule is None:
        yield
        return
    name, value = RULES[rule]
    with mock.patch(f"autotune.{name}", value):
        yield


def scores(rule: str | None, truths: list[Any], hours: float) -> list[tuple[bool, bool, float]]:
    """For each seed: right, harmful, and the share of the best settings' speed."""
    model, score = map(importlib.import_module, ("spark_model", "score"))
    found = []
    with without(rule):
        for truth in truths:
            spark = model.Spark(truth, truth.seed)
            pick = tune(spark, score.public_part(model), hours * 3600, random.Random(truth.seed).getrandbits(31))
            found.append(score.judge(truth, pick, late=spark.clock > hours * 3600))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("rules", nargs="*", metavar="RULE", help=", ".join(RULES))
    parser.add_argument("--hours", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    sys.path.insert(0, arguments.folder)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    truths = list(map(importlib.import_module("spark_model").Truth, seeds))
    whole = scores(None, truths, arguments.hours)
    for rule in (None, *(arguments.rules or RULES)):
        found = scores(rule, truths, arguments.hours) if rule else whole
        right, harmful, _ = (sum(column) for column in zip(*found, strict=True))
        changes = [100 * (own[2] - full[2]) for own, full in zip(found, whole, strict=True)]
        error = statistics.stdev(changes) / math.sqrt(len(changes))
        speed = f"speed {statistics.fmean(changes):+.2f} +- {error:.2f} points   other picks {sum(map(bool, changes))}"
        print(f"without {rule or 'none':18} right {right:3}   harmful {harmful:2}   {speed}", flush=True)


if __name__ == "__main__":
    main()
