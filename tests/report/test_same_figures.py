"""On simulated studies, at several stages of each, every view says the same of the same settings."""

import csv
import html
import io
import re
from dataclasses import replace
from functools import cache

import pytest
from rich.console import Console

from autotune.api import Results
from autotune.mlflow import runs
from autotune.objectives import OBJECTIVES
from autotune.report import amounts, sections, wording
from autotune.report.blocks import Readings, Table
from autotune.report.documents import study_document
from autotune.report.export_report import markdown_report, page
from autotune.report.post import post
from autotune.report.review import Review, figure
from autotune.report.spreadsheet import column, trials_csv
from autotune.report.terminal import show_status, show_study
from autotune.report.verdict import export_comment, headline, verdict_blocks
from autotune.report.verdict.speed import claim
from autotune.space import METHOD, TOKENS, holds
from tests.support import simulator

# A world's seed, the objective that leads, and the suite.
WORLDS = [
    (2, "latency", simulator.GRADED),
    (3, "latency", simulator.EXACT),
    (5, "speed", simulator.NO_SUITE),
    (7, "speed", simulator.EXACT),
]
TRIALS = 16
STAGES = (1, 7, TRIALS)


@cache
def simulated(seed, lead, suite):
    world = replace(simulator.random_world(seed), suite=suite)
    return simulator.run(world, trials=TRIALS, objectives=(lead, "quality"), lead=lead)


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


@pytest.fixture(scope="module")
def texts(review):
    """Every view that is words, with its markup taken out. Charts are not drawn."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.report.canvas._render", lambda chart, **_: b"<svg/>")
        as_html = html.unescape(re.sub("<[^>]*>", " ", page(review)))
    written = {
        "terminal": shown(show_study, review.study),
        "html": as_html,
        "markdown": markdown_report(review, None),
        "post": post(review, None),
        "mlflow": runs.parent_contents(review).tags[runs.DESCRIPTION],
    }
    return {view: flat(text.replace("**", "")) for view, text in written.items()}


def estimate_of(interval):
    return interval and {"estimate": interval.estimate, "low": interval.low, "high": interval.high}


def table_rows(table):
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_every_view_makes_the_verdicts_claim(review, texts):
    study, verdict, document = review.study, review.verdict, study_document(review.study)

    assert document["verdict"]["text"] == headline(review)
    assert headline(review) in texts["terminal"]
    assert headline(review) in repr(Results(study))
    if review.chosen is not review.baseline and review.chosen.speedup:
        words = claim(review, review.chosen)
        assert "estimated" in words
        for text in (*texts.values(), shown(show_status, study), export_comment(study, verdict.trial)):
            assert words in flat(text)


def test_every_view_gives_the_same_estimates_before_and_after(review, texts):
    document, results = study_document(review.study), Results(review.study)
    ranking = {entry["trial"]: entry for entry in document["ranking"]}
    front = {row["trial"]: row for row in table_rows(runs.tables(review)["front.json"])}
    keys = {"latency": "latency_ms", "ttft": "ttft_ms", "speed": "decode_tps"}

    for side, candidate in (("before", review.baseline), ("after", review.chosen)):
        for objective, key in keys.items():
            value = document["verdict"][side][key]
            assert value == getattr(getattr(results.verdict, side), key)
            assert value == pytest.approx(ranking[candidate.trial]["objectives"][objective]["estimate"])
            number = amounts.cell(objective, value).split()[0]
            assert [view for view, text in texts.items() if not re.search(rf"(?<![\d.]){number}\b", text)] == []
        assert document["verdict"][f"{side}_sample"]["timed_turns"] > 0
        tags = runs.trial_contents(review, review.trial(candidate.trial)).tags
        assert tags["estimate_over_all_boots"] == amounts.amount(review.lead, figure(candidate, review.lead))
        if candidate.trial in front:
            value = document["verdict"][side][keys[review.lead]]
            assert results.front[review.lead][candidate.trial] == pytest.approx(value)
            assert front[candidate.trial][f"estimated_{keys[review.lead]}"] == pytest.approx(value, rel=1e-3)
    if review.chosen is not review.baseline and review.verdict.speedup:
        assert ranking[review.verdict.trial]["speedup"] == document["verdict"]["speedup"]
        assert document["verdict"]["gains"][review.lead] == document["verdict"]["speedup"]


def test_every_view_gives_the_same_measurements_and_says_why_the_estimates_differ(review, texts):
    document, frame = study_document(review.study), Results(review.study).trials
    spreadsheet = list(csv.DictReader(io.StringIO(trials_csv(review))))

    for trial, entry, row in zip(review.finished, document["trials"], spreadsheet, strict=True):
        metrics = runs.trial_contents(review, trial).metrics
        for objective, key in (("latency", "latency_ms"), ("speed", "speed")):
            if entry[key]:
                others = float(row[column(objective)]), frame[objective][trial.number], metrics[key]
                assert others == pytest.approx([entry[key]] * 3, rel=1e-3)
                if objective == review.lead:
                    assert all(amounts.cell(objective, entry[key]) in texts[view] for view in ("terminal", "html"))
    for view in ("terminal", "html", "markdown", "mlflow"):
        assert wording.WHY_ESTIMATES_DIFFER in texts[view]


def test_every_view_gives_the_same_sensitivity(review, texts):
    entries, frame = study_document(review.study)["sensitivity"]["effects"], Results(review.study).effects
    mirrored = table_rows(runs.tables(review)["sensitivity.json"])

    for index, effect in enumerate(review.sensitivity.effects):
        assert entries[index]["quality"] == estimate_of(effect.quality)
        for objective in amounts.WITH_GAINS:
            gain, name = effect.gains.get(objective), f"{objective}_gain"
            assert entries[index]["gains"][objective] == estimate_of(gain)
            if gain is None:
                assert frame[name].isna()[index]
                assert mirrored[index][name] is None
                continue
            assert [frame[name][index], mirrored[index][name]] == pytest.approx([gain.estimate] * 2, abs=1e-4)
            for part in amounts.with_interval(gain, wording.percent, 1).split(" ", 1):
                assert all(part in texts[view] for view in ("terminal", "html", "markdown"))
        if review.lead in effect.gains:
            assert effect.gains[review.lead] == effect.speedup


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
        for name in ("Gain", *map(amounts.heading, OBJECTIVES)):
            if name in row:
                assert said.setdefault((row["Trial"], name), row[name]) == row[name]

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
    for curve in review.sensitivity.curves:
        for point in curve.points:
            row = review.candidate({**review.study.baseline, METHOD: curve.method, TOKENS: point.tokens})
            if row and row.outcome == "measured" and row is not review.baseline:
                assert point.speedup == row.speedup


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
