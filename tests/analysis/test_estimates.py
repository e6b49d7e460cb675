"""Each estimate is held to the boots of its own settings. All of it is simulated."""

import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import ndtri

from autotune.analysis import criteria
from autotune.analysis.conclusions import conclude
from autotune.engines import engine_for
from autotune.space import METHOD, PREFIX_CACHING, TOKENS, Knob, Space
from autotune.spaces.apply import launch_for
from autotune.spaces.fit import fit_space
from autotune.store import Store
from autotune.study.loop import run_trials
from tests.support.commands import HYBRID, VLLM, recipe
from tests.support.simulator import GRADED, NO_SUITE, Machine, World, random_world, run

MTP, NGRAM = (f"-sc.method {method} -sc.{TOKENS} 2" for method in ("mtp", "ngram"))
SPACES = ["kv-cache", "speculative", "batching", {"env.A": [1, 2]}, {METHOD: ["none", "ngram"]}]
TRUTH = World(
    yields=[({METHOD: "mtp"}, 1.9), ({METHOD: "ngram"}, 1.2)],
    gains=[({METHOD: "mtp"}, 0.8), ({"kv_cache_dtype": "fp8_e4m3"}, 1.4)],
    counters=True,
    turns=3,
    prompt_tokens=8000,
    boot_noise=0.004,
    request_noise=0.01,
    suite=NO_SUITE,
)


class RecipeMachine(Machine):
    """Serves what the recipe's command says, whatever the trial's settings name."""

    def __init__(self, source):
        super().__init__(TRUTH)
        self._source = source

    def serve(self, study, trial):
        launch = launch_for(self._source, {**study.fixed, **trial.settings}, HYBRID)
        knobs = (METHOD, PREFIX_CACHING, "kv_cache_dtype")
        runs = {name: engine_for("vllm").value_of(launch, name, HYBRID) for name in knobs}
        return super().serve(study, replace(trial, settings=runs))


@settings(max_examples=12)
@given(
    st.sampled_from(SPACES),
    st.sampled_from(["", MTP, NGRAM]),
    st.sampled_from(["", "--kv-cache-dtype fp8_e5m2"]),
    st.sampled_from(["--enable-prefix-caching", "--no-enable-prefix-caching"]),
)
@example("kv-cache", MTP, "", "--enable-prefix-caching")
def test_every_estimate_agrees_with_the_boots_of_its_own_settings(space, drafting, kv_cache, caching):
    source = recipe(f"{VLLM} {drafting} {kv_cache} {caching}")
    fitted, machine = fit_space(source, space, {}, HYBRID, origin=""), RecipeMachine(source)
    study = replace(TRUTH.study(fitted.plain, trials=7), space=fitted.space, baseline=fitted.baseline)
    run_trials(stored := Store.in_memory().create(study), machine, machine)

    findings = conclude(stored.load())

    for candidate in findings.candidates:
        measured_ms = statistics.fmean(trial.speeds[0].latency_ms for trial in candidate.boots)
        assert candidate.objectives["latency"].estimate == pytest.approx(measured_ms, rel=0.03)


def misled_by_counters(prompt_tokens):
    space = Space((Knob(METHOD, ("none", "draft")),))
    truth = replace(TRUTH, space=space, baseline={METHOD: "none"}, yields=[({METHOD: "draft"}, 1.2)], turns=1)
    study = run(replace(truth, prompt_tokens=prompt_tokens), trials=2)
    baseline, drafted = study.trials
    # These further turns are recorded as if they took a third of the steps, each three times as long.
    timed = drafted.speeds[0]
    odd = [replace(s, conversation=50 + n, prompt=str(n), steps=s.steps / 3) for n, s in enumerate(timed.samples * 9)]
    odd = [replace(sample, decode_tps=3 * sample.decode_tps) for sample in odd]
    misled = replace(drafted, further=(replace(timed, samples=tuple(odd)),))

    return sorted(conclude(replace(study, trials=(baseline, misled))).candidates, key=lambda found: found.trial)


@pytest.mark.parametrize("prompt_tokens", [100, 10_000, 100_000])
def test_the_turn_the_first_token_and_decode_speed_add_up_whichever_is_overruled(prompt_tokens):
    def reply_tokens(figures):
        return (figures["latency"].estimate - figures["ttft"].estimate) * figures["speed"].estimate

    before, after = (reply_tokens(candidate.objectives) for candidate in misled_by_counters(prompt_tokens))

    assert after == pytest.approx(before, rel=0.05)


def test_timed_turns_overrule_counters_that_disagree_with_them():
    speedup = misled_by_counters(prompt_tokens=100)[1].speedup

    assert speedup.estimate == pytest.approx(1.2, rel=0.03)
    assert speedup.low < 1.2 and speedup.high > 2.5


@pytest.mark.parametrize("baseline_boots", [1, 2, 5, 20])
def test_all_looks_together_err_no_more_often_than_one_interval(baseline_boots):
    """Both sides are equally fast, and the one with fewer boots gets the next."""
    counts = [(1, baseline_boots)]
    while len(counts) < criteria.MOST_LOOKS:
        ours, theirs = counts[-1]
        counts.append((ours, theirs + 1) if theirs <= ours else (ours + 1, theirs))
    ours, theirs = np.array(counts).T
    sums = np.random.default_rng(0).standard_normal((2, 200_000, 20), dtype=np.float32).cumsum(axis=-1)
    deviations = (sums[0][:, ours - 1] / ours - sums[1][:, theirs - 1] / theirs) / np.sqrt(1 / ours + 1 / theirs)

    assert 0.02 < (deviations > -ndtri(criteria.TAILS)).any(axis=1).mean() <= 0.025


def test_the_same_samples_give_the_same_findings_under_any_seed():
    study = run(replace(random_world(2), suite=GRADED), trials=14)

    assert all(conclude(replace(study, goal=replace(study.goal, seed=seed))) == conclude(study) for seed in (7, 8))
