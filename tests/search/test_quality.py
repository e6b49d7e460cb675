"""Quality for every knob, the owner's own ideas, an earlier study, and the wall clock. All of it is simulated."""

from dataclasses import replace

import pytest

from autotune.analysis.conclusions import conclude
from autotune.analysis.lessons import lessons_from
from autotune.analysis.sensitivity import sensitivity
from autotune.records import LOCAL, Failure, Item
from autotune.search import propose
from autotune.space import METHOD, RECIPE, TOKENS, Knob, Space, holds
from tests.support import simulator
from tests.support.simulator import EXACT, GRADED, World, carry_on, run

HOUR = 3600
SPACE = Space((Knob("keys", ("f16", "q8", "q4")), Knob("--fused", (False, True))))
BASELINE = {"keys": "f16", "--fused": False}
Q8, Q4, FUSED = {"keys": "q8"}, {"keys": "q4"}, {"--fused": True}
NATS = {"f16": 0.0, "q8": 0.004, "q4": 0.09}


def world(**truth):
    quiet = {"boot_noise": 0.004, "request_noise": 0.01, "counters": True, "suite": EXACT}
    return World(**{"space": SPACE, "baseline": BASELINE, "gains": [(FUSED, 1.3)], **quiet, **truth})


def effects_of(study):
    return sensitivity(study, conclude(study)).effects


def test_every_value_gets_a_divergence_even_if_it_is_too_slow_for_the_suite():
    truth = world(gains=[(FUSED, 1.3), (Q8, 0.7), (Q4, 0.6)], suite=GRADED, reading=lambda one: NATS[one["keys"]])
    found = {effect.values.get("keys"): effect.divergence for effect in effects_of(run(truth, budget_s=4 * HOUR))}

    assert found["q8"].estimate == pytest.approx(NATS["q8"], rel=0.3)
    assert found["q4"].low < NATS["q4"] < found["q4"].high


def test_budget_that_the_decision_does_not_need_scores_values_that_no_reading_covers():
    effects = effects_of(run(world(gains=[(FUSED, 1.3), (Q8, 0.7), (Q4, 0.6)], losses=[(Q4, 9)]), budget_s=8 * HOUR))

    assert "not tested" not in {effect.quality_reading for effect in effects}
    assert [effect.values for effect in effects if effect.quality_reading == "lowers"] == [Q4]


def test_a_large_divergence_spares_a_costly_suite():
    truth = world(gains=[(Q4, 1.4), (Q8, 1.2)], losses=[(Q4, 9)], suite=GRADED, reading=lambda one: NATS[one["keys"]])
    study = run(replace(truth, seats=1), budget_s=3 * HOUR)

    assert conclude(study).verdict.settings["keys"] == "q8"
    assert not any(trial.items for trial in study.trials if holds(trial.settings, Q4) and trial.purpose == "search")


@pytest.mark.parametrize(("failed", "passes"), [(0, 1), (2, 2)])
def test_a_finalist_whose_loss_is_near_the_limit_runs_the_suite_again_in_the_same_boot(monkeypatch, failed, passes):
    def item(self, suite, name, variant):
        is_hard = name in suite.items[1 : 1 + failed] and holds(self._settings, Q8)
        return Item(name, 0.0 if is_hard and not variant else 100.0)

    monkeypatch.setattr(simulator._Server, "item", item)
    truth = world(space=Space((Knob("keys", ("f16", "q8")),)), baseline={"keys": "f16"}, gains=[(Q8, 1.3)])
    study = run(replace(truth, suite=GRADED, reading=lambda one: 0.012 * holds(one, Q8)), trials=5)
    verdict = conclude(study).verdict

    assert (verdict.kind, verdict.passes) == ("better", passes)
    assert "repeat" not in {trial.purpose for trial in study.trials}


def test_one_wording_of_a_safety_item_that_always_fails_bars_nothing(monkeypatch):
    usual = simulator._Server.item

    def item(self, suite, name, variant=0):
        flips = (name, variant) == ("item0", 0) and holds(self._settings, FUSED)
        return Item(name, 0.0) if flips else usual(self, suite, name, variant)

    monkeypatch.setattr(simulator._Server, "item", item)
    findings = conclude(run(world(suite=replace(GRADED, max_loss=8)), trials=12))

    assert findings.verdict.settings["--fused"]
    assert not any(candidate.safety_regressions for candidate in findings.candidates)


def test_a_recipe_that_fails_most_of_the_suite_raises_the_alarm():
    assert "wrong tool-call parser" in conclude(run(world(losses=[({}, 80)], suite=GRADED), trials=1)).alarm
    assert conclude(run(world(suite=GRADED), trials=1)).alarm is None


def test_a_drafter_that_the_log_blames_is_booted_once_whatever_the_limit(monkeypatch):
    unknown = Failure("Model architectures are not supported", blames=(METHOD, "speculative.model"))
    monkeypatch.setattr(simulator, "Failure", lambda cause: unknown)
    knobs = (Knob(METHOD, ("none", "draft")), Knob(TOKENS, tuple(range(1, 11)), (METHOD, "draft")))
    study = run(World(Space(knobs), {METHOD: "none"}, crashes=[{METHOD: "draft"}]), trials=12)

    assert [trial.outcome for trial in study.trials] == ["measured", "crashed"]


def test_the_owners_idea_goes_next_even_outside_the_space_and_beyond_the_limits():
    idea = {**BASELINE, "keys": "q6", "--threads": 8}
    truth = world(gains=[(FUSED, 1.3), ({"--threads": 8}, 2.0)])
    done = run(truth, trials=8)
    tried = carry_on(truth, replace(done, tries=(idea,)))
    longer = carry_on(truth, replace(tried, goal=replace(tried.goal, trials=16)))

    assert [(trial.purpose, trial.settings, trial.soaked) for trial in tried.trials[8:]] == [("try", idea, True)]
    assert conclude(tried).verdict.trial == conclude(done).verdict.trial
    assert (conclude(longer).verdict.kind, conclude(longer).verdict.settings) == ("better", idea)


def test_an_earlier_study_is_checked_and_never_counted():
    old = run(world(gains=[(FUSED, 1.3), (Q8, 1.2)], crashes=[Q4]), budget_s=4 * HOUR)
    changed = world(gains=[(FUSED, 1.3), (Q8, 0.8), (Q4, 1.4)])
    new = carry_on(changed, replace(changed.study(budget_s=4 * HOUR), lessons=lessons_from(old)))

    assert new.trials[1].settings == conclude(old).verdict.settings == {**Q8, **FUSED}
    assert conclude(new).verdict.settings == {**Q4, **FUSED}
    assert conclude(new).avoid == ()


def test_the_verdict_is_confirmed_before_the_wall_clock_ends_the_study():
    truth = World(gains=[(FUSED, 1.3)], suite=EXACT)
    study = run(truth, until=1.2 * HOUR, handback_s=600)

    assert study.trials[-1].ended_at <= 1.2 * HOUR - 600
    assert conclude(study).verdict.kind == "better"
    assert propose(replace(study, trials=study.trials[:2]), LOCAL, now=1.2 * HOUR) is None


def test_a_comparison_gives_effects_for_the_knobs_in_which_its_recipes_differ():
    knobs = {"mine": BASELINE, "fused": {**BASELINE, **FUSED}, "both": {**Q8, **FUSED}}
    gains = [({RECIPE: "fused"}, 1.3), ({RECIPE: "both"}, 1.3 * 0.8)]
    study = run(world(space=Space((Knob(RECIPE, tuple(knobs)),)), baseline={RECIPE: "mine"}, gains=gains), budget_s=9e4)
    found = [(e.values, e.speedup.estimate) for e in effects_of(replace(study, recipe_knobs=knobs))]

    assert (FUSED, pytest.approx(1.3, rel=0.03)) in found
    assert (Q8, pytest.approx(0.8, rel=0.03)) in found
