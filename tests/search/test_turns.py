"""The verdict is about the time of a turn, and holds on text that the search never saw. All of it is simulated."""

from dataclasses import replace

import pytest

from autotune.analysis.assessment import Assessment
from autotune.analysis.conclusions import conclude
from autotune.analysis.sensitivity import sensitivity
from autotune.analysis.timing import replaced_timings
from autotune.records import Conversation, HostReadings, Sample, Speed, Target, Trial, Workload
from autotune.report.review import Review
from autotune.report.sections.effects import knobs
from autotune.report.verdict.cells import sentences
from autotune.space import METHOD, RECIPE, TOKENS, Knob, Space, holds
from tests.support.simulator import EXACT, NO_SUITE, World, run

HOUR = 3600
CACHE, NO_CACHE, DRAFT, FUSED = (
    {"prefix_caching": True},
    {"prefix_caching": False},
    {METHOD: "draft"},
    {"--fused": True},
)
SPACE = Space(
    (
        Knob("prefix_caching", (False, True)),
        Knob("--fused", (False, True)),
        Knob(METHOD, ("none", "draft")),
        Knob(TOKENS, (1, 2, 3, 4), (METHOD, "draft")),
    )
)
PLAIN = {**NO_CACHE, "--fused": False, METHOD: "none"}


def drafting(accepted, cost, counts=range(1, 17)):
    """The rules of a drafter each of whose tokens is that likely to follow the last, and costs that much of a step."""
    return {
        "yields": [({TOKENS: count}, (1 - accepted ** (count + 1)) / (1 - accepted)) for count in counts],
        "gains": [({TOKENS: count}, 1 / (1.1 + cost * count)) for count in counts],
    }


def world(**truth):
    quiet = {"boot_noise": 0.004, "request_noise": 0.01, "suite": EXACT, "counters": True}
    return World(**{"space": SPACE, "baseline": PLAIN, **quiet, **truth})


def agent(**truth):
    return world(turns=4, prompt_tokens=30_000, **truth)


def conversations(speeds):
    return {sample.conversation for speed in speeds for sample in speed.samples}


@pytest.mark.parametrize("counters", [True, False])
def test_the_cache_is_kept_although_decoding_is_faster_without_it(counters):
    truth = agent(baseline={**PLAIN, **CACHE}, gains=[(NO_CACHE, 1.03), (FUSED, 1.3)], counters=counters)
    verdict = conclude(run(truth, trials=12)).verdict

    assert (verdict.kind, verdict.objective) == ("better", "latency")
    assert holds(verdict.settings, {**CACHE, **FUSED})
    assert verdict.speedup.low < truth.latency(truth.baseline) / truth.latency(verdict.settings) < verdict.speedup.high
    assert verdict.before.latency_ms / verdict.after.latency_ms == pytest.approx(verdict.speedup.estimate)


def test_a_study_of_decode_speed_says_that_its_winner_makes_turns_worse():
    truth = agent(baseline={**PLAIN, **CACHE}, gains=[(NO_CACHE, 1.2)])
    verdict = conclude(run(truth, trials=12, objectives=("speed", "quality"))).verdict

    assert (verdict.objective, verdict.settings["prefix_caching"]) == ("speed", False)
    assert verdict.worse == ("latency", "ttft")


def test_the_first_objective_decides():
    truth = world(gains=[(FUSED, 0.7)], prefill_gains=[(FUSED, 2.0)])
    study = run(truth, trials=12, objectives=("ttft", "quality"))
    findings = conclude(study)
    (effect,) = (effect for effect in sensitivity(study, findings).effects if effect.values == FUSED)

    assert (findings.verdict.kind, findings.verdict.settings["--fused"]) == ("better", True)
    assert findings.verdict.speedup.estimate == pytest.approx(2.0, rel=0.03)
    assert (effect.speedup_reading, effect.speed_reading) == ("raises", "lowers")


def test_a_drafter_that_silently_stops_cache_hits_loses_to_the_cache():
    verdict = conclude(run(agent(no_hits=[DRAFT], **drafting(0.6, 0.1)), trials=12)).verdict

    assert holds(verdict.settings, {**CACHE, METHOD: "none"})


@pytest.mark.parametrize("counters", [True, False])
def test_settings_gain_nothing_by_replying_shorter(counters):
    study = run(world(lengths=[(FUSED, 0.3)], counters=counters), trials=10, sampler="grid")
    latencies = [trial.speeds[0].latency_ms for trial in study.trials]

    assert conclude(study).verdict.kind != "better"
    assert max(latencies) < 1.05 * min(latencies)


def test_settings_gain_nothing_by_failing_a_conversations_slow_turn():
    study = run(agent(baseline={**PLAIN, **CACHE}, gains=[({}, 20)], prefill_gains=[({}, 2)]), trials=1)
    whole, speed = study.trials[0], study.trials[0].speeds[0]
    partial = replace(
        speed, samples=tuple(sample for sample in speed.samples if sample.cached_tokens or sample.conversation)
    )
    other = replace(whole, number=1, purpose="search", settings={**whole.settings, **FUSED}, speeds=(partial,))
    findings = conclude(replace(study, trials=(whole, other)))

    assert partial.latency_ms < 0.95 * speed.latency_ms
    assert [candidate.speedup.estimate for candidate in findings.candidates] == pytest.approx([1, 1], rel=0.02)


def test_one_boot_of_a_drafter_prices_its_other_token_counts():
    truth = world(**drafting(0.8, 0.07))
    assessment = Assessment(run(truth, trials=2))
    drafts = [{**PLAIN, **DRAFT, TOKENS: count} for count in (1, 2, 3, 4)]
    gains = assessment.timing.predict(
        assessment.evidence.encoding.encode(drafts), assessment.evidence.baseline_row
    ).mean

    assert holds(assessment.study.trials[1].settings, DRAFT)
    assert 2.718281828**gains == pytest.approx([truth.latency(PLAIN) / truth.latency(one) for one in drafts], rel=0.1)


def test_a_fresh_boot_counts_drafts_in_wide_batches_of_conversations_that_the_search_never_had():
    study = run(world(**drafting(0.7, 0.1), text_noise=0.15), trials=16)
    first = next(trial for trial in study.trials if trial.purpose == "confirmation")
    searched = {number for t in study.trials if t.purpose == "search" for number in conversations(t.speeds + t.further)}

    assert [speed.concurrency for speed in first.further] == [1, 8]
    assert len(conversations(first.further)) >= 32
    assert not conversations(first.further) & searched
    assert conclude(study).verdict.fresh_turns >= 32


def test_a_drafter_that_looks_its_drafts_up_is_timed_on_all_its_conversations():
    space = Space((Knob(METHOD, ("none", "ngram")), Knob(TOKENS, (4,), (METHOD, "ngram"))))
    study = run(world(space=space, baseline={METHOD: "none"}, **drafting(0.8, 0.05)), trials=6)

    further = [speed for trial in study.trials if trial.settings[METHOD] == "ngram" for speed in trial.further]
    assert {speed.concurrency for speed in further} == {1}


def test_a_fresh_boot_that_does_not_draft_times_all_its_conversations():
    study = run(world(gains=[(FUSED, 1.3)], counters=True, suite=NO_SUITE), trials=10)
    fresh = [trial for trial in study.trials if trial.purpose == "confirmation" and trial.settings == study.baseline]

    assert {speed.concurrency for trial in fresh for speed in trial.further} == {1}
    assert conclude(study).verdict.before_sample.timed_turns > 12


def test_no_two_cells_of_a_boot_share_a_conversation():
    (baseline,) = run(world(workload=Workload("chat", (1, 4, 16))), trials=1).trials

    assert sum(len(conversations([speed])) for speed in baseline.speeds) == len(conversations(baseline.speeds))


def test_wide_batches_are_set_aside_where_the_engine_does_not_draft_in_them():
    truth = world(**drafting(0.8, 0.05), drafts_when_wide=False)
    study = run(truth, trials=12)
    verdict = conclude(study).verdict

    assert sum(speed.concurrency > 1 for trial in study.trials for speed in trial.further) == 1
    assert verdict.kind == "better"
    assert verdict.speedup.low < truth.latency(PLAIN) / truth.latency(verdict.settings) < verdict.speedup.high


def test_prefix_caching_is_priced_by_cache_salts_without_a_boot():
    truth = agent(baseline={**PLAIN, **CACHE})
    study = run(truth, facts={"cache_salt_is_exact": True}, trials=1)
    (effect,) = (effect for effect in sensitivity(study, conclude(study)).effects if effect.values == NO_CACHE)

    assert effect.speedup.estimate == pytest.approx(truth.latency(truth.baseline) / truth.latency(PLAIN), rel=0.02)
    assert "kv_capacity" not in effect.gains
    assert any("No server was booted without" in getattr(block, "text", "") for block in knobs(Review(study)))


@pytest.mark.parametrize(("prompts", "is_fresh"), [(2, False), (40, True)])
def test_half_of_the_owners_prompts_are_kept_back_unless_they_are_too_few(prompts, is_fresh):
    own = Workload("mine", prompts=(Conversation(()),) * prompts)
    verdict = conclude(run(world(gains=[(FUSED, 1.4)], workload=own), trials=8)).verdict

    assert (verdict.kind, verdict.fresh_turns > 0) == ("better", is_fresh)


def test_noise_from_the_text_is_rarely_called_better():
    noisy = (world(text_noise=0.2, counters=False, suite=NO_SUITE, seed=seed) for seed in range(20))

    assert [conclude(run(truth, trials=10)).verdict.kind for truth in noisy].count("better") <= 1


def test_on_a_noisy_host_the_verdict_agrees_with_the_ranking():
    for seed in range(3):
        study = run(world(boot_noise=0.15, suite=NO_SUITE, seed=seed), budget_s=3 * HOUR)
        findings = conclude(study)
        verdict = findings.verdict

        assert verdict.kind != "keep" or all(c.speedup.low < 1.03 for c in findings.candidates)
        assert verdict.trial == 0 or verdict.speedup.estimate > 1


def test_each_named_cell_gets_the_settings_to_use_in_it():
    truth = world(**drafting(0.7, 0.1), busy_gains=[(DRAFT, 0.4)], workload=Workload("chat", (1, 4, 16)))
    findings = conclude(run(truth, trials=12))
    single, four, sixteen = findings.cells

    assert [(cell.concurrency, cell.trial) for cell in findings.cells] == [(1, findings.verdict.trial), (4, 0), (16, 0)]
    assert four.verdict_speedup.high < 1 < single.verdict_speedup.low
    assert sixteen.speedup.estimate == 1


def test_with_a_target_the_most_streams_that_meet_it_decide():
    # First tokens take 0.25 s for each stream, or 0.1 s where prefill is fused.
    truth = world(prompt_tokens=1000, prefill_gains=[(FUSED, 2.5)], gains=[(FUSED, 0.9)])
    targets = (Target("ttft", 1350, 90),)
    verdict = conclude(run(truth, trials=10, objectives=("capacity", "quality"), targets=targets)).verdict

    assert (verdict.kind, verdict.objective, verdict.settings["--fused"]) == ("better", "capacity", True)
    assert (verdict.capacity.baseline, verdict.capacity.winner) == (5, 13)


@pytest.mark.parametrize("share", [1 / 8, 1.0])
def test_settings_whose_replies_break_only_under_overlap_do_not_win(share):
    findings = conclude(run(world(gains=[(FUSED, 3.6), (CACHE, 1.2)], corrupts=[(FUSED, share)]), budget_s=8 * HOUR))

    assert (findings.verdict.kind, findings.verdict.settings["--fused"]) == ("better", False)
    assert (FUSED, "replies are broken under load") in [(avoid.values, avoid.cause) for avoid in findings.avoid]


def test_broken_replies_that_the_reference_has_too_count_against_nobody():
    study = run(world(gains=[(FUSED, 1.5)], corrupts=[({}, 0.3)]), trials=10)

    assert {trial.outcome for trial in study.trials} == {"measured"}
    assert conclude(study).verdict.settings["--fused"]


def test_a_token_count_grows_beyond_the_listed_ones_only_while_the_best_is_at_the_edge():
    knobs = (*SPACE.knobs[:-1], replace(SPACE.knobs[-1], beyond=tuple(range(5, 17))))

    def counts(accepted, cost):
        study = run(world(space=Space(knobs), **drafting(accepted, cost)), budget_s=4 * HOUR)
        return conclude(study).verdict.settings[TOKENS], max(trial.settings.get(TOKENS, 0) for trial in study.trials)

    assert counts(0.9, 0.02)[0] >= 11
    assert counts(0.6, 0.3)[1] <= 4


def test_a_value_that_is_booted_once_is_crossed_with_nothing():
    space = Space((Knob("dtype", ("bfloat16", "float16"), once=("float16",)), *SPACE.knobs))
    study = run(world(space=space, baseline={"dtype": "bfloat16", **PLAIN}, gains=[(FUSED, 1.3)]), budget_s=4 * HOUR)

    assert sum(trial.settings["dtype"] == "float16" for trial in study.trials) == 1


def test_a_trial_on_a_slow_host_is_measured_again_and_its_timing_set_aside():
    study = run(world(gains=[(FUSED, 1.3)], disturbed=(2,)), trials=10)
    findings = conclude(study)
    (slowed,) = (candidate for candidate in findings.candidates if 2 in candidate.trials)

    assert (study.trials[4].purpose, study.trials[4].settings) == ("repeat", study.trials[2].settings)
    assert slowed.speedup.estimate > 0.95
    assert any("slow during trial 2: another program" in warning for warning in findings.warnings)


def test_a_baseline_that_was_only_timed_on_a_slow_host_gets_another_boot_once_it_is_calm():
    study = run(world(gains=[(FUSED, 1.3)], disturbed=range(3)), trials=14)
    verdict = conclude(study).verdict

    assert (study.trials[4].purpose, study.trials[4].settings) == ("repeat", PLAIN)
    assert (verdict.kind, verdict.settings["--fused"]) == ("better", True)


@pytest.mark.parametrize(("busy_tps", "replaced"), [(10.0, {0}), (30.0, set())])
def test_a_boot_on_a_busy_host_is_set_aside_only_if_a_calm_one_was_as_fast(busy_tps, replaced):
    def boot(number, decode_tps, disturbance=None):
        speeds = (Speed("chat", 1, 0, (Sample("a", decode_tps, ttft_ms=100.0),)),)
        readings = HostReadings(disturbance=disturbance)
        return Trial(number, PLAIN, "repeat", outcome="measured", speeds=speeds, readings=readings)

    assert replaced_timings([boot(0, busy_tps, "Another program ran."), boot(1, 20.0)]) == replaced


def test_a_host_that_is_always_slow_costs_few_boots():
    study = run(world(gains=[(FUSED, 1.3)], disturbed=range(99)), budget_s=4 * HOUR)

    assert sum(trial.purpose == "repeat" for trial in study.trials) <= 2
    assert conclude(study).verdict.kind == "better"


def test_settings_that_lead_only_at_many_streams_are_scored_and_until_then_named():
    space = Space((Knob(METHOD, ("none", "draft", "lookup")),))
    gains, busy = [(DRAFT, 2.0), ({METHOD: "lookup"}, 1.3)], [(DRAFT, 0.5)]
    truth = World(space, {METHOD: "none"}, gains, busy_gains=busy, workload=Workload("chat", (1, 16)))
    study = run(replace(truth, reading=lambda settings: 0.0, seats=1), budget_s=12 * HOUR)
    searched = max(trial.number for trial in study.trials if trial.purpose == "search")
    unscored = [replace(trial, items=()) if trial.number else trial for trial in study.trials[: searched + 1]]
    early = Review(replace(study, trials=tuple(unscored), state="running"))

    assert [study.trials[cell.trial].settings[METHOD] for cell in conclude(study).cells] == ["draft", "lookup"]
    assert "lookup) was faster still on chat at 16 streams" in " ".join(sentences(early, early.verdict))


@pytest.mark.parametrize("knob", [RECIPE, "--spec-draft-n-max"])
def test_drafting_that_no_named_knob_describes_is_ranked_by_its_whole_turn(knob):
    space = Space((Knob(knob, ("none", "short", "long")),))
    yields, steps = [({knob: "short"}, 1.8), ({knob: "long"}, 3.0)], [({knob: "short"}, 0.9), ({knob: "long"}, 0.75)]
    truth = World(space, {knob: "none"}, steps, yields, counters=True, suite=NO_SUITE)
    ranked = conclude(run(truth, trials=9)).candidates

    assert [candidate.settings[knob] for candidate in ranked] == ["long", "short", "none"]
    assert [candidate.speedup.estimate for candidate in ranked] == pytest.approx([2.25, 1.62, 1], rel=0.1)
