"""What failures say about settings that have never been booted."""

from dataclasses import replace

import pytest

from autotune.analysis.evidence import Evidence
from autotune.records import Failure, Goal, Sample, Speed, Study, Trial
from autotune.space import Knob, Space

SPACE = Space((Knob("a", (0, 1)), Knob("b", (0, 1)), Knob("c", ("x", "y", "z")), Knob("d", ("x", "y", "z"))))
PLAIN = {"a": 0, "b": 0, "c": "x", "d": "x"}
SPEEDS = (Speed("chat", 1, 0, (Sample("one", 30.0), Sample("two", 31.0))),)


def study_of(sound, crashed):
    """Each is a list of changes from the plain settings, which are sound."""
    measured, died = {"outcome": "measured", "speeds": SPEEDS}, {"outcome": "crashed", "failure": Failure("died")}
    rows = [(changes, measured) for changes in [{}, *sound]] + [(changes, died) for changes in crashed]
    trials = tuple(Trial(n, PLAIN | changes, "search", **result) for n, (changes, result) in enumerate(rows))
    return Study("faults", SPACE, PLAIN, Goal(trials=2 * len(trials)), trials=trials)


def survival(study, changes):
    evidence = Evidence(study)
    return evidence.survival(evidence.encoding.encode([PLAIN | changes]))[0]


def variations(changes, count):
    return [changes | {"c": c, "d": d} for c in "xyz" for d in "xyz"][:count]


def test_more_failures_of_one_pair_do_not_condemn_a_value_that_was_never_tried_alone():
    some, many = (survival(study_of([{"b": 1}], variations({"a": 1, "b": 1}, n)), {"a": 1}) for n in (5, 9))

    assert some > 0.25
    assert many == pytest.approx(some, abs=0.05)


def test_a_pair_that_keeps_failing_is_ruled_out():
    assert survival(study_of([{"b": 1}], variations({"a": 1, "b": 1}, 5)), {"a": 1, "b": 1, "c": "z"}) < 0.02


def test_a_value_that_fails_beside_every_partner_is_ruled_out():
    crashed = [{"a": 1}, {"a": 1, "b": 1, "c": "y"}, {"a": 1, "d": "y"}]

    assert survival(study_of([{"b": 1}], crashed), {"a": 1, "c": "z", "d": "z"}) < 0.05


def test_two_families_of_failures_are_both_ruled_out_and_spare_the_rest():
    crashed = [{"a": 1}, {"c": "z"}, {"a": 1, "b": 1, "c": "y", "d": "y"}, {"c": "z", "b": 1, "d": "y"}]
    study = study_of([{"b": 1, "c": "y", "d": "y"}], crashed)

    assert survival(study, {"a": 1, "d": "z"}) < 0.1
    assert survival(study, {"c": "z", "d": "z"}) < 0.1
    assert survival(study, {"b": 1}) > 0.9


def test_a_log_that_points_to_a_knob_rules_out_its_value_at_once():
    study = study_of([], [{"a": 1, "b": 1, "c": "y"}])
    blamed = replace(study.trials[1], failure=Failure("died", blames=("c",)))
    told = replace(study, trials=(study.trials[0], blamed))

    assert survival(told, {"c": "y"}) < 0.02 < 0.5 < survival(study, {"c": "y"})
    assert survival(told, {"a": 1, "b": 1}) > 0.7


def test_failures_whose_logs_differ_are_not_put_down_to_what_they_share():
    alike = study_of([], [{"a": 1, "b": 1}, {"a": 1, "c": "y"}])
    unlike = replace(alike, trials=(*alike.trials[:2], replace(alike.trials[2], failure=Failure("ran out of memory"))))

    assert survival(alike, {"a": 1}) < 0.2 < survival(unlike, {"a": 1})
