"""What is concluded from whole simulated studies."""

import math
import shutil
from dataclasses import replace

import pytest

from autotune.analysis.assessment import Assessment, assess
from autotune.analysis.conclusions import conclude
from autotune.records import Boot, HostReadings, LongContext, Recall, Sample
from autotune.space import METHOD, Exclusion, Knob, Space, holds
from autotune.store import find_study
from tests.store.old_studies import FIXTURES
from tests.support.simulator import EXACT, GRADED, NO_SUITE, World, carry_on, random_world, run

HOUR = 3600
SPACE = Space((Knob("keys", ("f16", "q8", "q4")), Knob("--fused", (False, True)), Knob("env.IDLE", (0, 1))))
BASELINE = {"keys": "f16", "--fused": False, "env.IDLE": 0}
Q8, Q4, FUSED = {"keys": "q8"}, {"keys": "q4"}, {"--fused": True}
GAINS = [(Q8, 1.15), (Q4, 1.4), (FUSED, 1.2)]


def world(**truth):
    quiet = {"boot_noise": 0.005, "request_noise": 0.01, "suite": EXACT}
    return World(**{"space": SPACE, "baseline": BASELINE, "gains": GAINS, **quiet, **truth})


def concluded(world, plain=None, **goal):
    return conclude(run(world, plain, **(goal or {"budget_s": 8 * HOUR})))


def test_nothing_is_concluded_before_the_baseline_is_measured():
    assert conclude(world().study()).verdict is None


def test_the_winner_is_the_fastest_within_the_limit_with_no_idle_change():
    findings = concluded(world(losses=[(Q4, 9), (Q8, 0.3)]))
    verdict = findings.verdict

    assert (verdict.kind, verdict.soaked) == ("better", True)
    assert verdict.settings == {**BASELINE, **Q8, **FUSED}
    assert verdict.speedup.low < 1.15 * 1.2 < verdict.speedup.high
    assert verdict.loss.low < 0.3 < verdict.loss.high
    assert [(holds(avoid.values, Q4), avoid.harm) for avoid in findings.avoid] == [(True, "quality")]


def test_a_wider_limit_lets_the_lossy_settings_win():
    assert holds(concluded(world(losses=[(Q4, 9)]), budget_s=8 * HOUR, max_loss=12).verdict.settings, Q4)


def test_the_winner_gets_a_fresh_boot_and_keeps_the_number_of_its_first():
    study = run(world(boot_noise=0.03), trials=14)
    verdict = conclude(study).verdict
    own = [trial for trial in study.trials if trial.settings == verdict.settings]

    assert verdict.fresh_boots == sum(trial.purpose == "confirmation" for trial in own) >= 1
    assert (verdict.trial, verdict.after_sample.boots) == (own[0].number, len(own))


def test_the_recipe_is_kept_where_everything_else_is_slower():
    verdict = concluded(world(gains=[(Q8, 0.9), (Q4, 0.8), (FUSED, 0.9), ({"env.IDLE": 1}, 0.9)])).verdict

    assert (verdict.kind, verdict.trial, verdict.settings, verdict.speedup) == ("keep", 0, BASELINE, None)


def test_noise_is_rarely_called_better():
    kinds = [concluded(World(seed=seed, suite=NO_SUITE), trials=12).verdict.kind for seed in range(30)]

    assert kinds.count("better") <= 3


def test_the_runner_up_wins_when_the_leader_fails_after_its_soak():
    findings = concluded(world(wears=[Q4]))

    assert (findings.verdict.kind, findings.verdict.settings["keys"]) == ("better", "q8")
    assert "failed the garbage check after the soak" in [avoid.cause for avoid in findings.avoid]


def test_a_repeated_safety_failure_bars_settings_of_the_same_quality():
    findings = concluded(world(unsafe=[Q4], suite=GRADED))

    assert findings.verdict.settings["keys"] == "q8"
    assert ("item0",) in [candidate.safety_regressions for candidate in findings.candidates]


def test_settings_that_the_suite_cannot_score_do_not_win():
    findings = concluded(world(unscorable=[Q4]))

    assert findings.verdict.settings["keys"] == "q8"
    assert "was faster still" in findings.verdict.reason
    assert any("could not score" in warning for warning in findings.warnings)


def test_the_search_leaves_a_family_that_cannot_be_scored():
    drafts = {METHOD: "draft"}
    study = run(World(gains=[(drafts, 1.8), (Q8, 1.2)], unscorable=[drafts], suite=EXACT, boot_noise=0.005), trials=18)

    assert sum(holds(trial.settings, drafts) for trial in study.trials) <= 4
    assert holds(conclude(study).verdict.settings, Q8)


def test_a_leader_that_cannot_be_scored_is_named_rather_than_passed_over():
    verdict = concluded(world(gains=[(Q4, 1.8)], unscorable=[Q4], boot_noise=0.002)).verdict

    assert (verdict.kind, verdict.settings["keys"], verdict.loss) == ("unconfirmed", "q4", None)
    assert "could not score" in verdict.reason


def test_a_study_that_was_stopped_early_does_not_say_keep():
    study = run(world(gains=[(Q8, 0.8), (Q4, 0.8), (FUSED, 0.8), ({"env.IDLE": 1}, 0.8)]), trials=2)

    assert conclude(study).verdict.kind == "keep"
    assert "2 of 12 combinations" in conclude(study).verdict.reason
    assert conclude(replace(study, state="interrupted")).verdict.kind == "unconfirmed"


def test_a_study_whose_reference_had_no_time_for_the_suite_runs_it_once_extended():
    truth = world(losses=[(Q4, 20)])
    short = run(truth, budget_s=1)
    longer = carry_on(truth, replace(short, goal=replace(short.goal, budget_s=None, trials=14)))

    assert short.trials[0].items == ()
    assert (longer.trials[1].purpose, len(longer.trials[1].items)) == ("reference", len(EXACT.items))
    assert (conclude(longer).verdict.kind, conclude(longer).verdict.settings["keys"]) == ("better", "q8")


def test_nothing_is_better_while_the_reference_has_not_run_the_suite():
    study = run(world(), trials=12)
    unscored = replace(study, trials=tuple(replace(trial, items=()) for trial in study.trials))

    assert (conclude(study).verdict.kind, conclude(unscored).verdict.kind) == ("better", "unconfirmed")


def test_one_pause_does_not_hand_a_workload_to_other_settings():
    def paused(trial):
        if not trial.soaked:
            return trial
        first, busy = trial.speeds
        samples = [replace(s, decode_tps=s.decode_tps / 13) for s in busy.samples[:2]] + list(busy.samples[2:])
        return replace(trial, speeds=(first, replace(busy, samples=tuple(samples))))

    study = run(world(), trials=12)

    assert conclude(replace(study, trials=tuple(map(paused, study.trials)))).winners == ()


def test_without_a_suite_quality_is_unknown_and_the_front_is_the_fastest():
    findings = concluded(world(suite=NO_SUITE))

    assert (findings.verdict.kind, findings.verdict.loss) == ("better", None)
    assert not any("quality" in candidate.objectives for candidate in findings.candidates)
    assert findings.front == (findings.candidates[0].trial,)


def test_the_front_shows_the_trade_between_speed_and_quality():
    findings = concluded(world(losses=[(Q4, 9), (Q8, 0.5)]), trials=16)

    assert {c.settings["keys"] for c in findings.candidates if c.trial in findings.front} == {"f16", "q8", "q4"}


def test_slower_settings_are_not_on_the_front_for_a_difference_in_quality_too_small_to_show():
    findings = concluded(world(losses=[(Q4, 9), (Q8, 0.5), (FUSED, 0.001)]), trials=16)

    assert [c.settings["--fused"] for c in findings.candidates if c.trial in findings.front] == [True] * 3


def test_the_front_covers_a_further_objective():
    slim = {"env.IDLE": 1}
    truth = world(gains=[*GAINS, (slim, 0.8)], memory=[(slim, 0.5)])
    findings = concluded(truth, trials=14, objectives=("speed", "quality", "memory"))

    assert {c.settings["env.IDLE"] for c in findings.candidates if c.trial in findings.front} == {0, 1}


@pytest.mark.parametrize("damage", [{"losses": [(Q4, 20)]}, {"garbles": [Q4]}])
def test_a_damaged_baseline_is_repaired_even_by_slower_settings(damage):
    truth = world(baseline={**BASELINE, **Q4}, gains=[(Q4, 1.6), (Q8, 1.15), (FUSED, 1.1)], **damage)
    verdict = concluded(truth, BASELINE).verdict

    assert (verdict.kind, verdict.repair.changes) == ("better", Q8)
    assert holds(verdict.settings, FUSED)
    assert verdict.speedup.high < 1
    assert verdict.repair.failed_checks == (("garbage",) if "garbles" in damage else ())


def test_plain_settings_outside_the_space_can_be_the_repair():
    space = Space((Knob("keys", ("q4",)), Knob("--fused", (False, True))))
    plain = {"keys": "f16", "--fused": False, "prefix_caching": False}
    verdict = concluded(world(space=space, baseline={**Q4, "--fused": False}, losses=[(Q4, 20)]), plain).verdict

    assert (verdict.kind, verdict.settings) == ("better", plain)
    assert verdict.repair.loss.low < 20 < verdict.repair.loss.high


def test_a_sound_baseline_needs_no_repair_and_crashing_plain_settings_are_reported():
    quantised = {**BASELINE, **Q8}
    assert concluded(world(baseline=quantised), BASELINE).verdict.repair is None

    findings = concluded(world(baseline=quantised, crashes=[{"keys": "f16"}]), BASELINE)
    assert findings.verdict.kind == "better"
    assert any("Plain settings" in warning for warning in findings.warnings)


@pytest.mark.parametrize("culprit", [Q4, {**Q4, **FUSED}])
def test_crashes_get_their_smallest_explanation(culprit):
    findings = concluded(world(crashes=[culprit]), trials=20, sampler="grid")

    assert [(avoid.values, avoid.cause) for avoid in findings.avoid] == [(culprit, "no kernel for these settings")]


def test_one_crash_is_blamed_on_its_one_unproven_value():
    study = run(world(crashes=[Q4]), trials=20, sampler="grid")
    trials = [t for t in study.trials if t.outcome == "measured" or t.settings == {**BASELINE, **Q4, **FUSED}]

    (avoid,) = conclude(replace(study, trials=tuple(trials))).avoid
    assert (avoid.values, avoid.only_with) == (Q4, FUSED)


def test_ruin_on_a_short_suite_is_to_be_avoided_and_stays_on_the_scale():
    suite = replace(GRADED, items=GRADED.items[:4])
    findings = concluded(world(losses=[(Q4, 80)], suite=suite), trials=20, sampler="grid", racing=False)

    assert Q4 in [avoid.values for avoid in findings.avoid]
    assert all(-100 <= c.loss.low <= c.loss.high <= 100 for c in findings.candidates)


def test_values_that_do_two_kinds_of_harm_are_named_once():
    truth = world(baseline={**BASELINE, **Q4}, garbles=[Q4], losses=[(Q4, 20)])

    (avoid,) = concluded(truth, BASELINE).avoid
    assert (avoid.values, avoid.harm) == (Q4, "damaged")
    assert "garbage" in avoid.cause
    assert "points" in avoid.cause


def test_prefix_caching_that_the_recipe_leaves_unset_is_not_turned_off_on_no_evidence():
    baseline = {"prefix_caching": None, "--fused": False}
    knobs = (Knob("prefix_caching", (None, False, True)), Knob("--fused", (False, True)))
    space = Space(knobs, (Exclusion({"prefix_caching": None}, "unknown default"),), baseline)

    for seed in range(3):
        verdict = concluded(world(space=space, baseline=baseline, seed=seed, boot_noise=0.002), trials=8).verdict
        assert verdict.settings == {"prefix_caching": True, **FUSED}


def test_a_workload_with_another_winner_is_named():
    findings = concluded(world(busy_gains=[(Q4, 0.4)]))
    keys = {candidate.trial: candidate.settings["keys"] for candidate in findings.candidates}

    assert [(winner.concurrency, keys[winner.trial] == "q4") for winner in findings.winners] == [(1, True), (4, False)]
    assert concluded(world()).winners == ()


def test_drift_is_reported():
    findings = concluded(world(drift_per_hour=-0.1, boot_s=600))

    assert findings.drift.high < 1
    assert "slower late in the study" in findings.unsteadiness


def test_unreliable_trials_are_warned_of():
    study = run(world(), trials=3)
    first, second, third = study.trials
    trials = (
        replace(first, boot=Boot(1, context_tokens=4096)),
        replace(second, boot=Boot(1, context_tokens=8192, no_effect={"keys": "the log says f16"})),
        replace(third, readings=HostReadings(throttled=True)),
    )

    throttled, idle, lengths = conclude(replace(study, trials=trials)).warnings

    assert "throttled during trial 2" in throttled
    assert idle == "keys had no effect in trial 1: the log says f16."
    assert "4096 tokens in trial 0; 8192 tokens in trial 1" in lengths


def test_every_stage_of_a_study_can_be_concluded():
    study = run(random_world(3), trials=16)

    for count in range(1, 17):
        findings = conclude(replace(study, trials=study.trials[:count]))
        assert findings.front
        assert all(math.isfinite(i.estimate) for c in findings.candidates for i in c.objectives.values())


def test_the_recipe_is_not_kept_while_a_noisy_host_leaves_a_large_gain_open():
    studies = (run(world(gains=[(FUSED, 1.2)], boot_noise=0.25, seed=seed), trials=6) for seed in range(12))
    kept = [findings for findings in map(conclude, studies) if findings.verdict.kind == "keep"]

    leads = [rival.speedup for findings in kept for rival in findings.candidates if rival.trial and rival.speedup]
    assert len(kept) < 6
    assert not [lead for lead in leads if lead.estimate > 1.03 and lead.high > 1.3]


def test_a_very_noisy_host_is_no_reason_to_keep_the_recipe(tmp_path):
    """A real demo in format 2. Two boots of its recipe decoded 36 and 19 tokens a second, and one rival 75."""
    study = find_study("demo", shutil.copy(FIXTURES / "noisy-2.db", tmp_path)).load()
    verdict = conclude(study).verdict

    assert [trial.outcome for trial in study.trials] == ["measured"] * 7
    assert (verdict.kind, verdict.trial) == ("unconfirmed", 4)


def test_a_finalist_with_a_fresh_boot_is_named_before_an_untested_rival_that_ties_with_it():
    space = Space((Knob("--fused", (False, True)), Knob("keys", ("f16", "q8"))))
    gains = [(FUSED, 1.04), ({"keys": "q8"}, 1.005)]
    study = run(World(space, {"--fused": False, "keys": "f16"}, gains, suite=NO_SUITE), trials=10)
    early = replace(study, trials=study.trials[:5])
    assessment, verdict = assess(early), conclude(early).verdict

    assert max(assessment.challengers, key=assessment.net_gain).settings == {"--fused": True, "keys": "f16"}
    assert (verdict.kind, verdict.settings, verdict.fresh_boots) == ("unconfirmed", {"--fused": True, "keys": "q8"}, 1)


def test_of_two_confirmed_settings_the_one_that_is_shown_as_faster_wins(monkeypatch):
    truth = world(space=Space((Knob("keys", ("f16", "q8", "q4")),)), baseline={"keys": "f16"}, suite=NO_SUITE)
    study = run(truth, trials=6)
    monkeypatch.setattr(Assessment, "is_confirmed", lambda self, candidate: True)
    monkeypatch.setattr(Assessment, "_standing", lambda self, candidate: holds(candidate.settings, Q8))

    assert conclude(study).verdict.settings == Q4


@pytest.mark.parametrize(("disturbance", "before_ms"), [(None, 1000), ("Other programs took 1 of 2 cores.", None)])
def test_a_long_turn_that_was_timed_on_a_busy_host_is_not_compared(disturbance, before_ms):
    study = run(world(), trials=6)
    tested = LongContext((Recall(20_000),), (Sample("0", 100, ttft_ms=500),), None, 51)
    trials = [replace(trial, long_context=tested) for trial in study.trials]
    for at, trial in enumerate(trials):
        if trial.settings == BASELINE:
            trials[at] = replace(trial, readings=HostReadings(disturbance=disturbance))

    figures = conclude(replace(study, trials=tuple(trials))).verdict.long_context

    assert (figures.tokens, figures.before_ms, figures.after_ms) == (20_000, before_ms, 1000)
