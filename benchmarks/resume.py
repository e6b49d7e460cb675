"""Does the `resume` command of an unconfirmed verdict settle it? Simulated studies, each resumed once as it advises.

    python benchmarks/resume.py --hours 2 --seeds 400

Every figure is simulated.
"""

from __future__ import annotations

import argparse
import statistics
from dataclasses import replace

import spark_model as model
from search import SimulatedTestbed, new_study

from autotune.analysis.conclusions import conclude
from autotune.report.next_steps import how_to_settle
from autotune.store import Store
from autotune.study.loop import run_trials
from autotune.study.options import read_options


def resumed(seed: int, budget_s: float) -> tuple[float, bool] | None:
    """Return the further time that was advised, and whether it settled the verdict. None if none was needed."""
    spark = model.Spark(model.Truth(seed), seed)
    stored, testbed = Store.in_memory().create(new_study(spark, model, budget_s, seed)), SimulatedTestbed(spark, model)
    run_trials(stored, testbed, testbed)
    study = stored.load()
    if not (advice := how_to_settle(study, conclude(study).verdict)):
        return None
    total_s = read_options({"budget": advice.command.split()[-1]}).budget
    stored.change(lambda header: replace(header, goal=replace(header.goal, budget_s=total_s)))
    run_trials(stored, testbed, testbed)
    return total_s - budget_s, conclude(stored.load()).verdict.kind != "unconfirmed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hours", type=float, default=2, help="of the first run")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    rows = [row for seed in seeds if (row := resumed(seed, arguments.hours * 3600))]
    print(f"{len(rows)} of {len(seeds)} studies were unconfirmed")
    if rows:
        minutes = statistics.median(further_s for further_s, _ in rows) / 60
        print(f"{sum(is_settled for _, is_settled in rows)} ended `better` or `keep` when resumed as advised")
        print(f"the median advice was {minutes:.0f} minutes more")


if __name__ == "__main__":
    main()
