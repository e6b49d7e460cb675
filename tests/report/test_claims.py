"""On simulated studies, a view claims no more than the trials showed, and counts all that they timed."""

import re
import statistics
from dataclasses import replace
from functools import cache

from autotune.objectives import figures_of
from autotune.records import Check, Sample, Speed
from autotune.report import markdown
from autotune.report.post import post
from autotune.report.review import Review
from autotune.report.sections import effects
from autotune.report.verdict import export_comment
from autotune.space import METHOD, TOKENS, Knob, Space
from tests.support.simulator import EXACT, World, run

DRAFTS, FUSED, Q4 = {METHOD: "lookup"}, {"--fused": True}, {"keys": "q4"}
SPACE = Space(
    (
        Knob("--fused", (False, True)),
        Knob("keys", ("f16", "q4")),
        Knob(METHOD, ("none", "lookup")),
        Knob(TOKENS, (2, 4), (METHOD, "lookup")),
    )
)


@cache
def simulated(drafting_loss=0.0):
    world = World(
        SPACE,
        {"--fused": False, "keys": "f16", METHOD: "none"},
        gains=[(FUSED, 1.3), (Q4, 1.2)],
        yields=[(DRAFTS, 1.5)],
        losses=[(Q4, 9), (DRAFTS, drafting_loss)],
        suite=EXACT,
        counters=True,
    )
    return run(world, trials=16)


def with_trials(study, change):
    return replace(study, trials=tuple(filter(None, map(change, study.trials))))


def drafting_effect(study):
    return next(effect for effect in Review(study).sensitivity.effects if effect.instead_of == {METHOD: "none"})


def test_token_probabilities_do_not_vouch_for_speculation_but_a_loss_that_they_show_is_told():
    assert drafting_effect(simulated()).quality is None
    assert drafting_effect(simulated()).speedup.low > 1
    assert drafting_effect(simulated(drafting_loss=5.0)).quality.high < -1


def test_an_effect_names_the_changes_that_it_never_ran_without():
    def said(study):
        review = Review(study)
        return markdown.render([*effects.knobs(review), *effects.draft_length(review)], lambda chart: chart.name)

    partly = with_trials(simulated(), lambda t: t if t.settings["--fused"] or t.settings[METHOD] == "none" else None)

    assert re.search(r"lookup.*: it ran only with \W*fused=true", said(partly))
    assert re.search(r"inferred from trials that also had \W*fused=true", said(partly))
    assert not re.search(r"lookup.*: it ran only with", said(simulated()))


def test_the_export_of_any_trial_counts_all_its_timed_turns_and_objects_to_a_loss():
    study = with_trials(simulated(), lambda trial: replace(trial, further=trial.speeds[:1]))
    review = Review(study)
    others = [c for c in review.candidates if c not in review.principals]

    assert {candidate.settings["keys"] for candidate in others} == {"f16", "q4"}
    for candidate in others:
        timed = sum(2 * len(trial.speeds[0].samples) for trial in candidate.measured)
        comment = export_comment(study, candidate.trial)
        assert f"from {timed} timed turn" in comment
        assert ("not recommended, since it" in comment) == (candidate.settings["keys"] == "q4")


def test_the_post_gives_the_sizes_of_all_turns_and_prefill_comes_from_all_timed_ones():
    short = tuple(
        Sample(f"short{n}", 40.0, prompt_tokens=100, completion_tokens=10, prefill_tps=900.0, conversation=900 + n)
        for n in range(50)
    )
    study = with_trials(simulated(), lambda t: replace(t, further=() if t.number else (Speed("chat", 1, 0, short),)))
    mean = statistics.fmean([200] * len(study.trials[0].speeds[0].samples) + [10] * 50)

    assert f"replies of {mean:.0f} tokens (mean; 10 to 200)" in post(Review(study), None)
    assert round(figures_of(study.trials[0], study.goal)["prefill"]) == 900


def test_a_check_that_the_server_refuses_is_named_as_not_verified():
    refused = Check("tool_call", None, "the server refuses tools", intact=False)
    study = with_trials(simulated(), lambda trial: replace(trial, checks=(*trial.checks, refused)))

    assert "The server refuses the requests of the tool_call check." in Review(study).verdict.unverified
    assert not [sentence for sentence in Review(simulated()).verdict.unverified if "refuses" in sentence]
