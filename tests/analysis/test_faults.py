"""What failures say about settings that have never been booted."""

from dataclasses import replace

import pytest

from autotune.analysis.evidence import Evidence
from autotune.records import Failure, Goal, Sample, Speed, Study, Trial
from autotune.search.retrial import retrial
from autotune.space import Exclusion, Knob, Space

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


def test_a_value_that_only_failed_beside_a_partner_is_retried_without_it():
    study = study_of([{"b": 1}], [{"c": "z", "b": 1, "a": 1}, {"a": 1, "b": 1}])

    assert retrial(Evidence(replace(study, goal=Goal(trials=100)))) is None
    assert retrial(Evidence(study))["b"] == 0


def test_a_retrial_never_boots_what_is_excluded_or_what_failed_alone():
    study = study_of([{"b": 1}], [{"c": "z", "b": 1}])
    space = replace(SPACE, exclusions=(Exclusion({"c": "z", "b": 0}, "known to fail"),))

    assert retrial(Evidence(study)) == PLAIN | {"c": "z"}
    assert retrial(Evidence(replace(study, space=space))) is None
    assert retrial(Evidence(study_of([{"b": 1}], [{"c": "z"}]))) is None
