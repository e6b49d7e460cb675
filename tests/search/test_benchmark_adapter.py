"""The simulated Spark and its adapter, as `make benchmark` runs them."""

import importlib
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import pytest

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.conclusions import conclude
from autotune.space import key_of


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("model", ["spark_model", "rough_spark_model"])
def test_a_tuner_ends_within_its_budget_with_a_verdict_that_the_scorer_takes(load, model):
    score, truth = load("score"), load(model).Truth(3)
    spark = load(model).Spark(truth, truth.seed)

    pick, kind, interval = load("search").tune(spark, score.public_part(load(model)), 7200, 0)

    assert 3600 < spark.clock <= 7200
    assert (kind, truth.is_sound(pick)) == ("better", True)
    assert interval[0] < truth.latency(truth.baseline) / truth.latency(pick) < interval[1]


def test_one_conversation_that_is_hard_to_draft_does_not_discredit_the_wide_batches(load):
    model = load("spark_model")
    study = load("search").run_study(model.Spark(model.Truth(648), 648), model, 7200, 0)
    factors = Assessment(study).timing.factors()

    drafts = max(factors.drafts.values(), key=lambda drafts: len(drafts.conversations))
    assert drafts.tokens[0] / drafts.steps[0] < 0.85 * (1 + drafts.accepted_per_step)
    assert factors.wide_batches_agree


def test_a_rival_that_stands_in_the_way_of_keep_is_tested_once_the_finalist_has_had_all_its_boots(load):
    model = load("spark_model")
    study = load("search").run_study(model.Spark(model.Truth(606), 606), model, 8 * 3600, Random(606).getrandbits(31))
    fresh = Counter(key_of(trial.settings) for trial in study.trials if trial.purpose == "confirmation")

    assert fresh.total() > criteria.MOST_LOOKS
    assert len(fresh.keys() - {key_of(study.baseline)}) > 1
    assert conclude(study).verdict.kind != "unconfirmed"


def test_spare_time_finds_a_best_token_count_that_the_model_of_drafts_does_not_expect(load, capsys):
    rates = {2: 12.8, 3: 17.2, 4: 16.8, 5: 16.3, 6: 15.8}  # as MiaAI-Lab published them for SGLang's MTP
    rows = [defaultdict(str, method="mtp", k=count, decode_tps=rate) for count, rate in rates.items()]

    load("replay").sweep("sweep", rows)

    assert "picks  3 of 5" in capsys.readouterr().out
