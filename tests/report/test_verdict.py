"""The verdict's words, given findings that each test states outright."""

from dataclasses import replace

import pytest

from autotune.analysis.findings import Avoid, Candidate, Findings, Repair, Verdict, WorkloadWinner
from autotune.models.interval import Interval
from autotune.records import Suite
from autotune.report import wording
from autotune.report.review import Review
from autotune.report.verdict import export_comment, verdict_blocks
from tests.report import studies

WINNING = {**studies.BASELINE, **studies.WINNER}
BETTER = Verdict("better", 4, WINNING, "It won", Interval(1.18, 1.15, 1.21), 3, Interval(0.4, -2.8, 3.6), 3.0)


def told(verdict, study=None, **findings):
    review = Review(study or studies.night())
    candidates = Candidate(4, (4,), WINNING, "measured", {}), Candidate(0, (0,), studies.BASELINE, "measured", {})
    review.findings = Findings(candidates, (4,), verdict, **findings)
    return [block.text for block in verdict_blocks(review)]


def test_a_win_is_told_with_its_interval_its_changes_and_what_to_avoid():
    avoid = Avoid({"speculative_method": "mtp", "prefix_caching": True}, "damaged", "wrong answers", (7,))

    assert told(BETTER, avoid=(avoid,)) == [
        "Use trial 4: 18% faster than your recipe (95% interval 15-21%; 3 fresh boots each).",
        "kv_cache_dtype auto -> fp8_e4m3\nspeculative_method none -> mtp, 2 tokens",
        "Quality: no loss seen on 69 tool-calling scenarios x 3 (-0.4 points; a loss of up to 3.6 cannot be excluded).",
        "No safety scenario got worse.",
        "Avoid: speculative_method=mtp with prefix_caching=true (wrong answers).",
    ]


def test_a_damaged_baseline_comes_first_and_a_slower_repair_is_called_slower():
    repair = Repair(Interval(12, 8, 16), ("recall",), studies.FP8)

    first, second, *_ = told(replace(BETTER, speedup=Interval(0.92, 0.90, 0.94), repair=repair))

    assert first.startswith("Your recipe damages the answers: it scores 12.0 points below plain settings")
    assert first.endswith("(recall). The repair: kv_cache_dtype auto -> fp8_e4m3.")
    assert second.startswith("Use trial 4: 8% slower than your recipe (95% interval 6-10%")


def test_a_damaged_baseline_is_never_called_a_keeper():
    verdict = Verdict("keep", 0, studies.BASELINE, "Nothing else passed", repair=Repair(None, ("recall",), {}))

    assert told(verdict)[1] == "No repair has been confirmed."


def test_a_winner_of_another_workload_is_named():
    winners = WorkloadWinner("code", 1, 0, 4, Interval(1.2)), WorkloadWinner("chat", 4, 0, 1, Interval(1.1))

    assert "Other settings win elsewhere: trial 1 on chat, 4 streams." in told(BETTER, winners=winners)


@pytest.mark.parametrize(
    ("speedup", "words"),
    [
        (Interval(1.05, 0.96, 1.14), "5% faster than your recipe (95% interval -4% to +14%)"),
        (Interval(1.02, 1.003, 1.04), "2.0% faster than your recipe (95% interval 0.3-4%)"),
        (Interval(1.05), "5% faster than your recipe (no interval yet)"),
        (Interval(1.05, 0.0, float("inf")), "5% faster than your recipe (no interval yet)"),
    ],
)
def test_an_unconfirmed_leader_is_never_made_to_look_surer_than_it_is(speedup, words):
    verdict = replace(BETTER, kind="unconfirmed", speedup=speedup, fresh_boots=0)

    assert told(verdict)[0] == f"Unconfirmed: trial 4 leads, {words}."


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (None, "a loss cannot be excluded"),
        (Interval(2.0, 1.0, 3.0), "a small loss, within the limit of 3,"),
        (Interval(5.0, -1.0, 11.0), "a loss beyond the limit of 3"),
        (Interval(0.02, -0.01, 0.05), "a loss of up to 0.05 cannot be excluded"),
        (Interval(0.0), "with so few items a loss cannot be excluded"),
    ],
)
def test_the_loss_that_cannot_be_excluded_is_always_told(loss, words):
    assert words in told(replace(BETTER, loss=loss))[2]


def test_blind_checks_and_the_suites_blind_spot_are_told():
    suite = Suite("fidelity", ("a", "b"), geometric=True, blind_spot="It cannot see a drafter's faults.")
    study = studies.night()
    study = replace(study, trials=(replace(study.trials[0], suite=suite), *study.trials[1:]))

    *_, blind_checks, blind_spot = told(BETTER, study, blind_checks=("json",))

    assert blind_checks.endswith("count against nobody: json.")
    assert "It cannot see a drafter's faults." in blind_spot


def test_safety_is_not_vouched_for_where_it_was_not_run():
    study = studies.night()
    trials = tuple(replace(trial, items=trial.items[:40]) for trial in study.trials)

    assert "Safety scenarios not run on these settings: TC-57." in told(BETTER, replace(study, trials=trials))


def test_a_baseline_that_does_not_boot_gives_its_cause_and_advice():
    assert [block.text for block in verdict_blocks(Review(studies.unbootable()))] == [
        "No verdict: your recipe did not boot: the model does not fit in memory.",
        "Use the flashinfer backend.",
    ]


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (4, "3 fresh boots each"),
        (13, "3 fresh boots each"),
        (0, "the baseline"),
        (2, "unconfirmed"),
        (7, "not recommended, damaged"),
        (18, "not recommended, crashed"),
    ],
)
def test_an_export_says_what_is_known_of_its_trial_in_two_lines(number, words):
    comment = export_comment(studies.hostile(), number)

    assert words in comment
    assert len(comment.splitlines()) <= 2
    assert ("unconfirmed" in comment) == (words == "unconfirmed")


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (90, "1m 30s"), (1200, "20m"), (3599.7, "1h"), (4200, "1h 10m")]
)
def test_durations_read_as_budgets_are_written(seconds, text):
    assert wording.duration(seconds) == text


def test_a_value_to_avoid_is_named_with_what_it_was_only_tried_with():
    avoid = Avoid({"prefix_caching": True}, "damaged", "wrong recall", (4,), {"speculative_method": "mtp"})
    lines = told(BETTER, avoid=(avoid,))
    assert "Avoid: prefix_caching=true, only tried with speculative_method=mtp (wrong recall)." in lines
