"""What gets booted, in whole simulated studies."""

from collections import Counter
from dataclasses import replace

import pytest

from autotune.analysis.conclusions import conclude
from autotune.errors import InputError
from autotune.records import LOCAL, Failure, Trial
from autotune.search import Proposal, Wait, propose
from autotune.space import METHOD, RECIPE, Exclusion, Knob, Space, holds, key_of
from tests.support.simulator import BASELINE, EXACT, NO_SUITE, SPACE, World, carry_on, next_step, random_world, run

HOUR = 3600
SAMPLERS = ["default", "tpe", "nsga2", "random", "grid"]
FAST = [({"--fused": True}, 1.3), ({"keys": "q8"}, 1.15)]
SMALL = Space((Knob("--fused", (False, True)), Knob("keys", ("f16", "q8"))))


def small_world(**truth):
    return World(space=SMALL, baseline={"--fused": False, "keys": "f16"}, **{"gains": FAST, **truth})


def with_goal(study, **goal):
    return replace(study, goal=replace(study.goal, **goal))


def test_the_time_that_an_unconfirmed_verdict_asks_for_grows_as_the_gain_shrinks_and_settles_it():
    asked = []
    for gain in (1.3, 1.07):
        truth = small_world(gains=[({"--fused": True}, gain)], suite=EXACT, counters=True, request_noise=0.01, seed=3)
        study = run(truth, trials=4)
        asked.append(conclude(study).verdict.settling_s)
        resumed = carry_on(truth, with_goal(study, trials=None, budget_s=study.elapsed_s + asked[-1]))
        assert conclude(resumed).verdict.kind == "better"

    assert asked[1] > 2 * asked[0]


def accidental_repeats(study):
    boots = Counter(key_of(t.settings) for t in study.trials if t.purpose in ("search", "reference") or not t.number)
    return [key for key, count in boots.items() if count > 1]


@pytest.mark.parametrize("trials", [1, 2, 3, 4, 6, 10])
def test_a_limit_on_trials_is_spent_exactly_and_claims_no_more_than_it_showed(trials):
    study = run(World(gains=FAST, suite=EXACT), trials=trials)
    verdict = conclude(study).verdict

    assert study.boots == trials
    assert study.trials[0].settings == BASELINE
    assert not accidental_repeats(study)
    assert verdict.kind != "better" or verdict.fresh_boots >= 1
    assert trials > 1 or (verdict.kind, verdict.trial) == ("unconfirmed", 0)


@pytest.mark.parametrize("trials", [7, 15])
def test_every_trial_asked_for_is_booted_even_where_no_knob_matters(trials):
    assert run(World(), trials=trials).boots == trials


@pytest.mark.parametrize("minutes", [10, 25, 60, 100])
@pytest.mark.parametrize("seed", range(2))
def test_the_budget_is_never_overrun(minutes, seed):
    assert run(random_world(seed), budget_s=minutes * 60).elapsed_s <= minutes * 60


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_honours_exclusions_repeats_nothing_and_confirms(sampler):
    banned = [{"weights": "q4"}, {METHOD: "draft", "keys": "q8"}]
    space = replace(SPACE, exclusions=tuple(Exclusion(part, "known to fail") for part in banned))
    world = World(space=space, gains=[({METHOD: "lookup"}, 1.4), *FAST], crashes=[{"keys": "q4"}], suite=EXACT)

    study = run(world, trials=22, sampler=sampler)

    assert study.boots == 22
    assert not [trial for trial in study.trials if any(holds(trial.settings, part) for part in banned)]
    assert not accidental_repeats(study)
    assert conclude(study).verdict.kind == "better"


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_study_ends_by_itself_once_a_small_space_is_settled(sampler):
    study = run(small_world(), budget_s=100 * HOUR, sampler=sampler)

    assert study.boots <= 12
    assert conclude(study).verdict.settings == {"--fused": True, "keys": "q8"}


@pytest.mark.parametrize("knobs", [(), (Knob("keys", ("f16",)),)])
def test_a_space_of_one_settings_keeps_the_recipe(knobs):
    study = run(World(space=Space(knobs), baseline={knob.name: "f16" for knob in knobs}), trials=5)
    findings = conclude(study)

    assert (study.boots, findings.verdict.kind, findings.front) == (1, "keep", (0,))


def test_the_recipe_is_booted_again_before_it_is_kept():
    study = run(small_world(gains=[({"--fused": True}, 0.5), ({"keys": "q8"}, 0.5)], suite=EXACT), trials=12)

    assert conclude(study).verdict.kind == "keep"
    assert [trial.purpose for trial in study.trials if trial.settings == study.baseline] == ["baseline", "repeat"]
    assert study.trials[-1].purpose == "repeat"


def test_on_a_noisy_host_a_change_that_gains_nothing_is_left_out_of_the_winner():
    worlds = (small_world(gains=[({"--fused": True}, 4)], boot_noise=0.15, suite=NO_SUITE, seed=n) for n in range(16))
    winners = [conclude(run(world, trials=8)).verdict.settings for world in worlds]

    assert winners.count({"--fused": True, "keys": "f16"}) >= 11  # with no price for noise, 5 are


def test_a_value_that_only_the_baseline_may_have_is_never_proposed():
    space = replace(SPACE, exclusions=(Exclusion({"keys": "f16"}, "pinned"),), exempt=BASELINE)
    study = run(World(space=space, gains=FAST), trials=10)

    assert all(trial.settings == BASELINE for trial in study.trials if trial.settings["keys"] == "f16")
    assert study.boots == 10


def test_a_proposal_depends_on_the_study_alone():
    study = run(random_world(1), trials=12)

    for count in range(1, 12):
        assert next_step(replace(study, trials=study.trials[:count]), LOCAL).settings == study.trials[count].settings


def test_interrupted_settings_are_tried_again_and_do_not_count():
    study = run(World(gains=FAST), trials=3)
    cut = Trial(2, study.trials[2].settings, "search", outcome="interrupted", failure=Failure("link lost"))

    assert propose(replace(study, trials=(*study.trials[:2], cut)), LOCAL) == Proposal(cut.settings, "search")


def test_a_host_waits_for_the_last_trial_in_flight():
    study = run(World(gains=FAST), trials=3)
    flying = replace(study.trials[2], outcome=None, host="other")

    assert propose(replace(study, trials=(*study.trials[:2], flying)), LOCAL) == Wait()


def test_raising_the_limit_carries_an_unconfirmed_study_to_a_verdict():
    world = small_world()
    short = run(world, trials=4)
    longer = carry_on(world, with_goal(short, trials=10))

    assert conclude(short).verdict.kind == "unconfirmed"
    assert conclude(longer).verdict.kind == "better"
    assert not accidental_repeats(longer)


def test_the_search_uses_the_fast_loader_and_the_winner_is_confirmed_without_it():
    study = run(small_world(), facts={"has_fast_loader": True}, trials=8)

    assert {(trial.purpose, trial.fast_loader) for trial in study.trials} == {
        ("baseline", False),
        ("search", True),
        ("confirmation", False),
    }


def test_a_fast_loader_that_fails_costs_one_boot_and_is_held_against_no_settings():
    study = run(small_world(loader_fails=True), facts={"has_fast_loader": True}, trials=8)
    failed, again = study.trials[1:3]

    assert (failed.outcome, again.outcome, again.settings) == ("interrupted", "measured", failed.settings)
    assert sum(trial.fast_loader for trial in study.trials) == 1
    assert (conclude(study).verdict.kind, conclude(study).avoid) == ("better", ())


def test_an_objective_that_the_baseline_cannot_measure_ends_the_study():
    with pytest.raises(InputError, match="objective kv_capacity cannot be measured"):
        run(small_world(), trials=8, objectives=("kv_capacity", "quality"))


def test_suggested_fixes_are_booted_first():
    fix = {**BASELINE, "--threads": 12}

    assert run(World(), facts={"suggestions": (fix,)}, trials=3).trials[1].settings == fix


def test_a_crashing_value_costs_few_boots():
    world = World(gains=[({"keys": "q4"}, 1.5), *FAST], crashes=[{"keys": "q4"}])

    assert sum(trial.outcome == "crashed" for trial in run(world, trials=30).trials) <= 4


@pytest.mark.parametrize("limit", [{"trials": 30}, {"budget_s": 1.5 * HOUR}])
def test_hosts_work_side_by_side_each_against_its_own_baseline(limit):
    world = World(gains=FAST, host_speeds={"slow": 0.7, "fast": 1.3, "usual": 1.0}, suite=EXACT)

    study = carry_on(world, world.study(**limit))
    verdict = conclude(study).verdict

    for host in world.host_speeds:
        first, *later = [trial for trial in study.trials if trial.host == host]
        assert (first.purpose, first.settings) == ("baseline", BASELINE)
        assert len(later) > 3
    assert not accidental_repeats(study)
    assert study.boots == limit.get("trials", study.boots)
    assert study.elapsed_s <= limit.get("budget_s", study.elapsed_s)
    assert verdict.kind == "better"
    assert verdict.speedup.estimate == pytest.approx(1.3 * 1.15, rel=0.08)


def test_a_comparison_interleaves_every_recipe_and_ranks_them_with_ties():
    space = Space((Knob(RECIPE, ("mine", "twin", "quick", "broken")),))
    world = World(space, {RECIPE: "mine"}, [({RECIPE: "quick"}, 1.4)], crashes=[{RECIPE: "broken"}], suite=EXACT)

    study = run(world, budget_s=10 * HOUR)
    findings = conclude(study)

    order = [trial.settings[RECIPE] for trial in study.trials]
    assert order == ["mine", "twin", "quick", "broken", *["mine", "twin", "quick"] * 2]
    assert all(len(trial.items) == len(EXACT.items) for trial in study.trials if trial.outcome == "measured")
    assert {c.settings[RECIPE]: c.rank for c in findings.candidates} == {
        "quick": 1,
        "mine": 2,
        "twin": 2,
        "broken": None,
    }
    assert (findings.verdict.kind, findings.verdict.settings, findings.verdict.fresh_boots) == (
        "better",
        {RECIPE: "quick"},
        2,
    )


def test_the_default_sampler_gets_closer_to_the_best_than_random_search():
    def reached(sampler):
        picks = [(w, conclude(run(w, trials=20, sampler=sampler)).verdict) for w in map(random_world, range(3))]
        return sum(w.latency(w.baseline) / w.latency(verdict.settings) for w, verdict in picks)

    assert reached("default") > 1.03 * reached("random")


def test_a_drafter_whose_crash_blames_nothing_is_booted_twice_at_most():
    study = run(World(crashes=[{METHOD: "draft"}], counters=True, suite=NO_SUITE), trials=14)

    assert 1 <= sum(trial.outcome == "crashed" for trial in study.trials) <= 2


def test_a_failure_after_the_soak_counts_against_relatives_that_passed_their_checks():
    truth = World(gains=[({METHOD: "lookup"}, 1.5), *FAST], wears=[{METHOD: "lookup"}], suite=EXACT)
    study = run(truth, budget_s=4 * HOUR)

    assert 1 <= sum(trial.outcome == "damaged" for trial in study.trials) <= 5
    assert conclude(study).verdict.kind == "better"


def test_a_leader_is_never_named_untested_beside_harmful_relatives():
    truth = random_world(8)
    verdict = conclude(run(truth, budget_s=2 * 3600)).verdict

    assert truth.losses and verdict.trial and truth.loss(verdict.settings) == 0


def test_the_search_leaves_more_fresh_boots_for_a_small_gain_than_for_a_large_one():
    def ended(gain, seed):
        world = World(gains=[({"--fused": True}, gain)], suite=NO_SUITE, boot_noise=0.01, request_noise=0.02, seed=seed)
        study = run(world, budget_s=HOUR)
        return conclude(study).verdict.kind, sum(trial.purpose == "confirmation" for trial in study.trials)

    assert ended(1.4, seed=1) == ("better", 1)
    assert [ended(1.05, seed) for seed in (1, 2)] == [("better", 3)] * 2
