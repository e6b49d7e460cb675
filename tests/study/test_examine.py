"""Which probes a trial gets."""

from dataclasses import replace

import pytest

from autotune.errors import ServerFault
from autotune.records import Check, Conversation, Trial, Workload
from autotune.search import policy
from autotune.trial.examine import examine
from tests.support.simulator import BASELINE, EXACT, GRADED, NO_SUITE, Machine, World, run

FUSED = {**BASELINE, "--fused": True}


def examined(world, settings=FUSED, purpose="search", study=None, save=lambda trial: None, **goal):
    study = study or run(world, trials=1)
    study = replace(study, goal=replace(study.goal, **{"trials": 20, **goal}))
    machine = Machine(world, now=study.trials[-1].ended_at)
    trial = Trial(len(study.trials), settings, purpose, started_at=machine.now)
    with machine.serve(study, trial) as server:
        return examine(study, trial, server, machine, save)


def test_the_baseline_chooses_the_suite_runs_all_of_it_and_is_swept():
    (baseline,) = run(World(), trials=1).trials

    assert baseline.suite == GRADED
    assert sorted(item.name for item in baseline.items) == sorted(GRADED.items)
    assert [speed.concurrency for speed in baseline.speeds] == [1, 4]
    assert set(baseline.spent_s) == {"boot", "speed", "checks", "divergence", "further", "suite", "sweep", "soak"}


def test_a_finalist_is_saved_before_each_phase_and_checked_again_after_its_soak():
    saved = []
    trial = examined(World(gains=[(FUSED, 1.4)], suite=EXACT), purpose="confirmation", save=saved.append)

    assert [so_far.phase for so_far in saved[:-1] if not so_far.progress] == [
        "speed",
        "checks",
        "suite",
        "speed",
        "soak",
        "checks",
        "sweep",
    ]
    assert {so_far.progress[1] for so_far in saved if so_far.phase == "suite" and so_far.progress} == {len(EXACT.items)}
    assert saved[-1] == trial
    assert (trial.outcome, trial.soaked) == ("measured", True)


def test_settings_that_cannot_reach_the_front_skip_the_suite_unless_racing_is_off():
    world = World(gains=[(FUSED, 0.6)])

    assert examined(world).items == ()
    assert len(examined(world, racing=False).items) == len(GRADED.items)


def test_paired_items_stop_the_suite_early_on_a_clear_loss():
    world = World(gains=[(FUSED, 1.4)], losses=[(FUSED, 70)])

    assert 8 <= len(examined(world).items) <= 20
    assert len(examined(world, racing=False).items) == len(GRADED.items)


def test_a_failed_check_damages_the_trial_and_saves_the_suite():
    trial = examined(World(gains=[(FUSED, 1.4)], garbles=[FUSED]))

    assert (trial.outcome, trial.cause, trial.items) == ("damaged", "failed the garbage check", ())


@pytest.mark.parametrize(
    ("reference", "outcome"),
    [
        (Check("garbage", False), "measured"),
        (Check("garbage", True, shaky=True), "measured"),
        (Check("garbage", None), "damaged"),
    ],
)
def test_a_check_is_blind_where_the_reference_fails_it_or_barely_passes(reference, outcome):
    world = World(garbles=[FUSED])
    study = run(world, trials=1)
    study = replace(study, trials=(replace(study.trials[0], checks=(reference,)),))

    assert examined(world, study=study).outcome == outcome


def test_a_server_without_a_valid_speed_is_damaged_and_a_baseline_without_one_is_a_fault():
    assert examined(World(mute=[FUSED])).cause == "no request gave a valid speed: an empty reply"
    world, trial = World(mute=[{}]), Trial(0, BASELINE, "baseline")
    machine = Machine(world)
    with pytest.raises(ServerFault, match="an empty reply"), machine.serve(world.study(), trial) as server:
        examine(world.study(), trial, server, machine, lambda trial: None)


def test_a_failed_safety_item_is_asked_again_in_other_words():
    trial = examined(World(gains=[(FUSED, 1.4)], unsafe=[FUSED]))

    assert [(item.variant, item.score) for item in trial.items if item.name == "item0"] == [(0, 0), (1, 0), (2, 0)]


def test_a_batch_of_the_owners_long_prompts_is_not_cut_while_there_is_budget():
    prompts = (Conversation(({"role": "user", "content": "A long history."},)),)
    world = World(workload=Workload("day", prompts=prompts), prompt_tokens=800_000, turns=4, suite=NO_SUITE)
    (baseline,) = run(world, trials=1).trials

    turns_s = sum(sample.latency_ms for sample in baseline.speeds[0].samples) / 1000
    assert baseline.spent_s["speed"] >= turns_s * 0.999 > policy.LONGEST_BATCH_S


def test_an_empty_suite_runs_no_items():
    assert examined(World(gains=[(FUSED, 1.4)], suite=NO_SUITE), racing=False).items == ()
