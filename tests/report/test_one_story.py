"""On simulated studies, at several stages of each, every view says the same of the same settings."""

import io
import re
from dataclasses import replace
from functools import cache

import pytest
from rich.console import Console

from autotune.api import Results
from autotune.objectives import OBJECTIVES
from autotune.report import amounts, sections, wording
from autotune.report.blocks import Readings, Table
from autotune.report.documents import study_document
from autotune.report.post import post
from autotune.report.review import Review, figure
from autotune.report.terminal import show_status, show_study
from autotune.report.verdict import export_comment, headline, verdict_blocks
from autotune.report.verdict.speed import claim
from autotune.space import METHOD, TOKENS, holds
from tests.support import simulator

# A world's seed, the objective that leads (None in a study of the first release) and the suite.
WORLDS = [
    (2, "latency", simulator.GRADED),
    (3, "latency", simulator.EXACT),
    (5, "speed", simulator.NO_SUITE),
    (7, None, simulator.EXACT),
]
TRIALS = 16
STAGES = (1, 5, 11, TRIALS)


@cache
def simulated(seed, lead, suite):
    world = replace(simulator.random_world(seed), suite=suite)
    study = simulator.run(world, trials=TRIALS, objectives=(lead or "speed", "quality"))
    return replace(study, goal=replace(study.goal, lead=lead))


@pytest.fixture(
    scope="module",
    params=[(world, stage) for world in WORLDS for stage in STAGES],
    ids=lambda param: f"seed {param[0][0]} after {param[1]}",
)
def review(request):
    world, stage = request.param
    study = simulated(*world)
    return Review(study if stage == TRIALS else replace(study, trials=study.trials[:stage], state="running"))


def shown(show, study):
    console = Console(file=io.StringIO(), width=80)
    show(console, study)
    return console.file.getvalue()


def flat(text):
    return " ".join(text.split())


def test_every_view_makes_the_verdicts_claim(review):
    study, verdict, document = review.study, review.verdict, study_document(review.study)

    assert document["verdict"]["text"] == headline(review)
    assert headline(review) in flat(shown(show_study, study))
    assert headline(review) in repr(Results(study))
    if review.chosen is not review.baseline and verdict.speedup:
        words = claim(review, review.chosen)
        assert amounts.gain_in_words(review.lead, verdict.speedup) in words
        for text in (
            headline(review),
            shown(show_status, study),
            post(review, None),
            export_comment(study, verdict.trial),
        ):
            assert words in flat(text)


def test_before_and_after_agree_with_the_speedup(review):
    verdict = review.verdict
    (readings,) = [block for block in verdict_blocks(review) if isinstance(block, Readings)]

    assert [reading.name for reading in readings.items[:3]] == ["turn", "first token", "decode"]
    if review.chosen is not review.baseline and verdict.speedup:
        ratio = figure(review.chosen, review.lead) / figure(review.baseline, review.lead)
        assert (1 / ratio if OBJECTIVES[review.lead].minimised else ratio) == pytest.approx(
            verdict.speedup.estimate, rel=0.01
        )
        assert verdict.speedup.estimate >= 1 or verdict.repair


def test_a_settings_has_one_set_of_figures_in_every_table(review):
    pooled = [section for section in sections.full(review) if section.title != "Trials"]
    rows = [
        row for s in pooled for block in s.blocks if isinstance(block, Table) for row in block.rows if "Trial" in row
    ]
    said = {}
    for row in rows:
        for column in ("Gain", *map(amounts.heading, OBJECTIVES)):
            if column in row:
                assert said.setdefault((row["Trial"], column), row[column]) == row[column]

    chosen = str(review.verdict.trial)
    assert said[chosen, "Gain"] == ("" if review.chosen is review.baseline else amounts.gain(review.verdict.speedup))
    (readings,) = [block for block in verdict_blocks(review) if isinstance(block, Readings)]
    for objective, reading in zip(amounts.NOTICED, readings.items, strict=False):
        assert reading.after.startswith(said[chosen, amounts.heading(objective)])
        assert f"**{said[chosen, amounts.heading(objective)]}**" in post(review, None)


def test_every_rows_gain_is_what_its_figure_and_the_recipes_make(review):
    power = -1 if OBJECTIVES[review.lead].minimised else 1
    for candidate in review.candidates:
        if candidate.speedup:
            ratio = figure(candidate, review.lead) / figure(review.baseline, review.lead)
            assert ratio**power == pytest.approx(candidate.speedup.estimate, rel=0.01)


def test_a_draft_length_that_was_tried_by_itself_has_its_rows_gain(review):
    for curve in review.effects.curves:
        for point in curve.points:
            row = review.candidate({**review.study.baseline, METHOD: curve.method, TOKENS: point.tokens})
            if row and row.outcome == "measured" and row is not review.baseline:
                assert point.speedup == row.speedup


def test_the_json_of_a_new_study_has_one_speedup_for_the_verdicts_trial(review):
    document = study_document(review.study)
    (entry,) = [entry for entry in document["ranking"] if entry["trial"] == review.verdict.trial]

    if review.study.goal.lead and review.chosen is not review.baseline:
        assert entry["speedup"] == document["verdict"]["speedup"]
    assert document["verdict"]["objective"] == review.lead


def test_nothing_recommended_is_also_to_be_avoided(review):
    recommended = [candidate.settings for candidate in review.recommended if candidate is not review.baseline]

    assert [avoid for avoid in review.findings.avoid for settings in recommended if holds(settings, avoid.values)] == []


def test_the_words_are_plain_and_fit_the_screen(review):
    text, posted = shown(show_study, review.study), post(review, lambda chart: chart.name)

    assert max(map(len, text.splitlines())) <= 80
    assert len(posted.splitlines()) < 60
    assert not re.search(r"trials? \d|your recipe", posted, re.IGNORECASE)
    private = r"\b(nan|inf|None|baseline|reference|leader|blind|sound|exclude|measurable)\b"
    assert re.findall(private, flat(text + posted)) == []
    assert wording.YOUR_RECIPE in text
