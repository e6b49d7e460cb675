"""The verdict's words, given findings that each test states outright."""

import re
from dataclasses import replace

import pytest

from autotune.analysis.findings import Avoid, Capacity, Repair, TurnFigures, Verdict
from autotune.models.interval import Interval
from autotune.records import Conversation, Divergence, Finding, Goal, ProbeOptions, Target, Workload
from autotune.report import amounts, markdown, wording
from autotune.report.blocks import Readings, Table
from autotune.report.next_steps import after_a_run
from autotune.report.post import post
from autotune.report.review import Review
from autotune.report.sections import ranking, speed
from autotune.report.verdict import export_comment, verdict_blocks
from autotune.study.limits import extended
from autotune.study.options import read_options
from tests.report import studies
from tests.report.studies import BETTER, choice, concluded


def told(*arguments, **findings):
    blocks = verdict_blocks(concluded(*arguments, **findings))
    return ["; ".join(map(str, block.items)) if isinstance(block, Readings) else block.text for block in blocks]


def changed_trials(edit):
    study = studies.finished()
    return replace(study, trials=tuple(map(edit, study.trials)))


def test_a_win_is_told_in_real_units_with_its_changes_its_crossover_and_what_to_avoid():
    avoid = Avoid({"speculative_method": "mtp", "prefix_caching": True}, "damaged", "wrong answers", (7,))
    cells = choice(1, 4, 1.6, 1.6), choice(4, 4, 1.1, 1.1), choice(8, 0, 1, 0.88), choice(16, 0, 1, 0.7)

    assert told(avoid=(avoid,), cells=cells) == [
        "Use trial 4: a turn takes an estimated 6.10 s instead of 8.40 s (38% faster; 95% interval 31-45%).",
        "kv_cache_dtype auto -> fp8_e4m3\nspeculative_method none -> mtp, 2 tokens",
        "turn 8.40 -> 6.10 s; first token 1.00 s (no clear change from 900 ms); decode 41.0 -> 63.0 tok/s; "
        f"cache hits 88% (was 88%); {amounts.name('kv_capacity')} 910,000 -> 760,000 tokens",
        "Estimated for mixed at 1 stream from 68 timed turns in 4 boots of trial 4, and 45 timed turns in 2 boots of "
        "your recipe, without --quick. 200 more turns ran side by side, for token counts only. "
        "Trial 4 had 3 fresh boots after the search, with 60 new turns, timed or side by side.",
        "Quality: 89.6 on 69 tool-calling scenarios, and 90 for your recipe. "
        "A loss under 4 points would not have shown.",
        "Trial 4 is the one to use at 1 to 4 streams.",
        "At 8 streams or more, keep your recipe: trial 4 is 12% slower at 8.",
        "Avoid: speculative_method=mtp with prefix_caching=true (wrong answers).",
    ]


def test_whatever_leads_a_figure_that_gets_clearly_worse_is_named_and_red():
    tripled = TurnFigures(9900, 2700, 63, 0)
    gains = {**BETTER.gains, "latency": Interval(0.85, 0.8, 0.9), "ttft": Interval(0.33, 0.3, 0.4)}
    verdict = replace(BETTER, objective="speed", speedup=gains["speed"], after=tripled, gains=gains)
    review = concluded(replace(verdict, worse=("latency", "ttft")), goal=Goal(lead="speed"))

    headline, _, readings, price, *_ = verdict_blocks(review)

    assert headline.text.startswith("Use trial 4: decode is an estimated 63.0 tok/s instead of 41.0 tok/s (54% faster;")
    assert {r.name: r.tone for r in readings.items[:3]} == {"turn": "bad", "first token": "bad", "decode": "good"}
    assert price.text == (
        "Clearly worse: a turn takes an estimated 9.90 s instead of 8.40 s "
        "and the first token takes an estimated 2.70 s instead of 900 ms."
    )


@pytest.mark.parametrize("gain", [Interval(1.54), Interval(1.54, 0.9, 2.6), Interval(0.78, 0.5, 1.2)])
def test_a_large_change_whose_interval_does_not_exclude_none_has_no_colour_and_no_arrow(gain):
    review = concluded(replace(BETTER, kind="unconfirmed", speedup=gain, gains=dict.fromkeys(BETTER.gains, gain)))

    (readings,) = [block for block in verdict_blocks(review) if isinstance(block, Readings)]
    cells = ranking.figures(review, review.chosen, amounts.NOTICED).values()

    assert {figure.tone for figure in (*readings.items, *cells)} == {"plain"}
    assert "->" not in " ".join(map(str, readings.items))


def test_the_verdict_the_post_and_the_export_say_what_they_rest_on_and_what_was_not_verified(monkeypatch):
    study = replace(studies.finished(), probes=ProbeOptions(quick=True))
    review = concluded(replace(BETTER, unverified=("The tool_call check was ignored.",), worse=("ttft",)), study)
    monkeypatch.setattr("autotune.report.verdict.Review", lambda _: review)

    for text in (markdown.render(verdict_blocks(review)), post(review, None), export_comment(study, 4)):
        assert re.search("68 timed turns in 4 boots .* 45 timed turns in 2 boots .* with --quick", text)
        assert "Not verified: The tool_call check was ignored." in text
        assert "Clearly worse: the first token takes" in text


@pytest.mark.parametrize(
    ("state", "settling_s", "budget"),
    [("finished", 1500, "2h25m"), ("finished", None, "3h55m"), ("interrupted", 1500, "8h")],
)
def test_an_unconfirmed_verdict_leads_to_resume_with_a_total_budget_and_not_to_export(state, settling_s, budget):
    goal = Goal(budget_s=8 * 3600, objectives=("latency", "quality"), lead="latency")
    study = replace(studies.finished(), name="my study", state=state)  # it has run for 1h 56m
    review = concluded(replace(BETTER, kind="unconfirmed", settling_s=settling_s), study, goal)

    command = f"autotune study resume 'my study' --budget {budget}"
    assert command in markdown.render(verdict_blocks(review))
    assert command in after_a_run(review)
    assert "export" not in after_a_run(review)
    assert "resume" not in post(review, None)
    assert extended(review.study, read_options({"budget": budget})).budget_s > study.elapsed_s + (settling_s or 0)


def test_what_diagnosis_found_is_told_unless_the_winner_fixes_it_and_so_is_a_drafter_that_was_left_out():
    fixed = Finding("large_cache", "The cache is 16-bit", "Use fp8", studies.FP8)
    unfixed = Finding("eager", "CUDA graphs are off", "Remove --enforce-eager", {"--enforce-eager": False})
    study = replace(studies.finished(), findings=(fixed, unfixed), untried_drafters={"--drafter acme/d": 900_000_000})

    *before, also, drafter = told(BETTER, study)

    assert "16-bit" not in " ".join(before)
    assert also == "Also: CUDA graphs are off. Remove --enforce-eager."
    assert drafter.endswith("download of 0.9 GB. Start the study again with: --from made-up --drafter acme/d")


def test_a_diagnosed_fix_that_was_tried_and_lost_is_not_advised():
    finding = Finding("large_cache", "The cache is 16-bit", "Use fp8", studies.FP8)
    study = replace(studies.finished(), findings=(finding,))

    *_, also = told(replace(BETTER, kind="keep", trial=0, settings=studies.BASELINE), study)

    assert re.fullmatch(r"Also: The cache is 16-bit\. Trial \d had the fix, and is not recommended\.", also)


def test_a_scenario_that_ran_twice_counts_once_in_the_share_of_the_suite():
    study = changed_trials(lambda trial: replace(trial, items=2 * trial.items[:40]))

    assert any("on 40 of 69 tool-calling scenarios" in line for line in told(BETTER, study))


def test_only_a_confirmed_win_leads_to_export():
    assert "study export -o tuned.yaml" in after_a_run(concluded())
    assert "export" not in after_a_run(concluded(replace(BETTER, kind="keep", trial=0, settings=studies.BASELINE)))


def test_too_few_prompts_of_the_owners_are_told():
    own = Workload("mixed", file="day.jsonl", prompts=(Conversation(({"role": "user", "content": "Hello"},)),))
    study = replace(studies.finished(), probes=ProbeOptions((own,)))

    assert "too few" in told(replace(BETTER, fresh_turns=0), study)[3]
    assert told(BETTER, study)[3].startswith("Estimated for day.jsonl at 1 stream ")
    assert "too few" not in " ".join(told(BETTER, study))


@pytest.mark.parametrize(
    ("held", "words"),
    [
        (Capacity(4, 8, 16), "your recipe held 4 streams but not 16, and trial 4 held 8 streams but not 16."),
        (Capacity(0, 16, 16), "missed it throughout, and trial 4 held 16 streams (and may hold more)."),
    ],
)
def test_under_a_target_the_streams_of_both_sides_are_told(held, words):
    goal = Goal(objectives=("capacity",), lead="capacity", targets=(Target("ttft", 2000, 90),))

    lines = told(replace(BETTER, objective="capacity", capacity=held), goal=goal)

    assert lines[4].startswith("For a target of p90 first token under 2 s: ")
    assert lines[4].endswith(words)
    assert ("it meets the target at 8 streams instead of 4 (estimated capacity" in lines[0]) == (held.baseline == 4)


def test_an_alarm_comes_before_all_else_and_a_slower_repair_is_called_slower():
    repair = Repair(Interval(12, 8, 16), ("recall",), studies.FP8)
    verdict = replace(BETTER, speedup=Interval(0.92, 0.90, 0.94), after=TurnFigures(9130), repair=repair)

    alarm, damage, headline, *_ = told(verdict, alarm="Your recipe fails 60 of 69 scenarios")

    assert alarm == "WARNING: Your recipe fails 60 of 69 scenarios."
    assert damage.startswith("Your recipe damages the answers: it scores 12 points below plain settings")
    assert damage.endswith("(recall). The repair: kv_cache_dtype auto -> fp8_e4m3.")
    assert (
        headline == "Use trial 4: a turn takes an estimated 9.13 s instead of 8.40 s (8% slower; 95% interval 6-10%)."
    )


def test_a_damaged_baseline_is_never_called_a_keeper():
    verdict = Verdict("keep", 0, studies.BASELINE, "Nothing else passed", repair=Repair(None, ("recall",), {}))

    assert told(verdict)[1] == "No repair has been confirmed."


def test_a_cell_in_which_the_winner_was_not_measured_is_not_vouched_for():
    cells = choice(1, 4, 1.4, 1.4), replace(choice(16, 4, 1, 1), speedup=None, verdict_speedup=None)

    assert told(cells=cells)[-2:] == [
        "Trial 4 is the one to use at 1 stream.",
        "Not yet compared with your recipe on mixed at 16 streams.",
    ]


def test_a_winner_of_another_workload_is_named():
    cells = choice(1, 4, 1.2, 1.2, "code"), choice(4, 1, 1.1, 1.0, "chat")

    assert told(cells=cells)[-2:] == [
        "Trial 4 is the one to use on code at 1 stream.",
        "On chat at 4 streams, use trial 1 (kv_cache_dtype=fp8_e4m3): it is 10% faster than your recipe there.",
    ]


@pytest.mark.parametrize(
    ("speedup", "words"),
    [
        (Interval(1.05, 0.98, 1.12), "(5% faster; 95% interval -2.0% to +12%)."),
        (Interval(1.02, 1.003, 1.04), "(2.0% faster; 95% interval 0.3-4%)."),
        (Interval(1.2, 0.98, 1.48), "(too noisy to tell)."),
        (Interval(1.05), "(5% faster, with no interval yet)."),
        (Interval(1.05, 0.0, float("inf")), "(5% faster, with no interval yet)."),
    ],
)
def test_an_unconfirmed_leader_is_never_made_to_look_surer_than_it_is(speedup, words):
    headline = told(replace(BETTER, kind="unconfirmed", speedup=speedup, fresh_boots=0))[0]

    assert headline.startswith("Unconfirmed, but trial 4 is the best so far: ")
    assert headline.endswith(words)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (Interval(2.0, 1.0, 3.0), "The loss of 2 points is real, but within the limit of 3."),
        (Interval(5.0, -1.0, 11.0), "The loss of 5 points is over the limit of 3."),
        (Interval(0.02, -0.01, 0.05), "A loss under 0.1 points would not have shown."),
        (Interval(0.0), "That is too few to show a loss."),
    ],
)
def test_the_loss_that_could_have_been_missed_is_always_told(loss, words):
    assert told(replace(BETTER, loss=loss))[4].endswith(words)


@pytest.mark.parametrize(
    ("own_kl", "words"), [(0.002, "two readings of your recipe differ about as much."), (0.0005, "is real, but within")]
)
def test_a_loss_of_fidelity_is_set_beside_the_references_own_noise(own_kl, words):
    def read(trial):
        suite = trial.suite and replace(trial.suite, geometric=True)
        return replace(trial, suite=suite, divergence=Divergence(0.003 if trial.number else own_kl, 99 - trial.number))

    assert words in told(replace(BETTER, loss=Interval(0.3, 0.1, 0.5)), changed_trials(read))[4]


def test_the_table_of_boots_counts_the_further_turns_that_were_timed():
    def turns(study):
        table = next(block for block in speed.workloads(Review(study)) if isinstance(block, Table))
        return int(table.rows[0]["Turns"])

    wide = [replace(studies.finished().trials[0].speeds[0], concurrency=64)]
    longer = changed_trials(lambda trial: replace(trial, further=(*trial.speeds[:1], *wide)))

    assert turns(longer) == 2 * turns(changed_trials(lambda trial: replace(trial, further=())))


def test_a_change_in_the_numerics_is_told_in_words():
    study = changed_trials(lambda trial: replace(trial, divergence=Divergence(0.0114, 10_000)))

    assert "Against your recipe there is a small shift in token probabilities (KL 0.011)." in told(BETTER, study)[4]
    assert amounts.shift(0.0) == "no shift in token probabilities"


def test_safety_is_not_vouched_for_where_it_was_not_run():
    study = changed_trials(lambda trial: replace(trial, items=trial.items[:40]))

    assert "Safety scenarios not run on these settings: TC-57." in told(BETTER, study)


def test_an_objective_that_cannot_be_measured_is_given_as_the_reason_for_no_verdict():
    baseline = replace(studies.finished().trials[0], boot=None)
    study = studies.study_of(baseline, goal=Goal(objectives=("kv_capacity",), lead="kv_capacity"))

    (headline,) = verdict_blocks(Review(study))

    assert headline.text.startswith("No verdict. The objective kv_capacity cannot be measured")


def test_a_baseline_that_does_not_boot_gives_its_cause_and_advice():
    assert [block.text for block in verdict_blocks(Review(studies.unbootable()))] == [
        "No verdict: your recipe did not boot: the model does not fit in memory.",
        "Use the flashinfer backend.",
    ]


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (4, "faster; 95% interval"),
        (13, "faster; 95% interval"),
        (0, "the recipe unchanged"),
        (2, "unconfirmed"),
        (7, "not recommended, damaged"),
        (18, "not recommended, crashed"),
    ],
)
def test_an_export_says_what_is_known_of_its_trial_in_a_few_lines(number, words):
    comment = export_comment(studies.hostile(), number)

    assert words in comment
    assert len(comment.splitlines()) <= 4
    assert ("unconfirmed" in comment) == (words == "unconfirmed")


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (90, "1m 30s"), (1200, "20m"), (3599.7, "1h"), (4200, "1h 10m")]
)
def test_durations_read_as_budgets_are_written(seconds, text):
    assert wording.duration(seconds) == text


def test_a_value_to_avoid_is_named_with_what_it_was_only_tried_with():
    avoid = Avoid({"prefix_caching": True}, "damaged", "wrong recall", (4,), {"speculative_method": "mtp"})
    lines = told(avoid=(avoid,))
    assert lines[-1] == (
        "Avoid: prefix_caching=true (wrong recall). "
        "Each trial that showed this had speculative_method=mtp; it is not known to be safe without that."
    )
