import io
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import pytest
from rich.console import Console

from autotune.analysis.findings import Effect, Sensitivity
from autotune.models.interval import Interval
from autotune.records import Boot, Goal
from autotune.report import screen
from autotune.report.blocks import Table, Toned
from autotune.report.progress import Progress, ending
from autotune.report.sections import effects
from autotune.report.terminal import show_probe, show_status, show_studies, show_study
from autotune.report.verdict import export_comment
from autotune.space import METHOD, TOKENS
from tests.report import studies
from tests.support import simulator


def console_of(*, terminal=False):
    return Console(file=io.StringIO(), width=80, force_terminal=terminal, color_system=None, _environ={"TERM": "xterm"})


def shown(show, subject, **options):
    console = console_of(**options)
    show(console, subject)
    return console.file.getvalue()


def too_wide(text):
    """A path is one word, and is never broken."""
    return [line for line in text.splitlines() if len(line) > 80 and len(line.split()) > 1]


def test_the_verdict_comes_before_the_front_the_effects_and_the_trials():
    text = shown(show_study, studies.finished())

    marks = ("Use trial 4", "would not have shown", "The front", "What each knob does", "What to avoid", "Trials")
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


def test_each_value_has_five_figures_with_their_intervals_or_not_measured():
    gains = {"latency": Interval(1.18, 1.15, 1.21), "ttft": Interval(0.99, 0.7, 1.4), "kv_capacity": Interval(2, 2, 2)}
    readings = "not tested", "no measurable effect"
    effect = Effect(studies.FP8, {"kv_cache_dtype": "auto"}, None, Interval(-0.4, -2.1, 1.3), *readings, 2, gains=gains)
    review = studies.concluded()
    review.sensitivity = Sensitivity((replace(effect, speedup=gains["latency"]),))

    (table,) = [block for block in effects.knobs(review) if isinstance(block, Table)]
    text = shown(screen.show, [table])

    cells = list(table.rows[0].values())[1:]
    assert cells == ["+18% (+15 to +21)", "-1.0% (-30 to +40)", "not measured", "+100% (exact)", "-0.40 (-2.1 to +1.3)"]
    assert [getattr(cell, "tone", "plain") for cell in cells] == ["good", "plain", "plain", "good", "plain"]
    assert too_wide(text) == []
    assert all(words in text for words in ("Turn", "Decode", "Quality", "(+15 to +21)", "(-2.1 to +1.3)"))


def test_a_token_count_that_is_only_predicted_is_not_given_as_a_result():
    drafts = {METHOD: "draft"}
    study = simulator.run(simulator.World(), trials=1)
    speeds = tuple(replace(speed, acceptance=(0.8, 0.1, 0, 0, 0, 0, 0, 0)) for speed in study.trials[0].speeds)
    deep = replace(study.trials[0], number=1, settings=study.baseline | drafts | {TOKENS: 8}, speeds=speeds)

    text = " ".join(shown(show_study, replace(study, trials=(*study.trials, deep))).split())

    assert re.search(r"It may be fastest at [1-6] tokens?, which is only predicted\.", text)


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("show", [show_study, show_status])
def test_it_fits_80_columns_and_text_from_logs_is_not_obeyed(show, terminal):
    study = studies.hostile()
    text = shown(show, replace(study, name="[bold]x[/oops] :smile: \x1b[2J"), terminal=terminal)

    assert too_wide(text) == []
    assert "[bold]x[/oops] :smile:" in text
    assert not {"\x1b", "\x07", "…"} & set(text)


def test_a_comparison_names_its_recipes_and_shows_a_tie_as_a_tie():
    text = shown(show_study, studies.comparison())

    assert "Use sglang-fp8 (trial 1)" in text
    assert "over vllm-fp8" in text
    gain = re.search(r"\((\d+)% faster", " ".join(text.split()))[1]
    assert re.search(rf"engine vllm -> sglang\s[^>]*\+{gain}%", text.partition("What each knob does")[2])
    assert len(re.findall(r"^\s*=2\s", text, re.MULTILINE)) == 2


def test_a_knob_that_the_server_ignored_is_named():
    idle = studies.trial(
        1, {"prefix_caching": True}, 50, boot=Boot(9, no_effect={"prefix_caching": "it was turned off"})
    )

    text = shown(show_study, studies.study_of(studies.finished().trials[0], idle))

    assert "prefix_caching had no effect in trial 1: it was turned off." in text


def test_status_gives_the_phase_and_the_time_left_or_the_way_to_resume():
    running = shown(show_status, studies.running())
    interrupted = shown(show_status, replace(studies.running(), state="interrupted"))

    assert "trial 5 (prefix_caching=true): quality tests, 41 of 69" in running
    assert re.search(r"Ends: +by \d\d:\d\d.* \(in 7h 19m\)", running)
    assert "/logs/trial-005.log" in running
    assert re.search(r"Best so far: +trial 4", running)
    assert "autotune study resume made-up" in interrupted
    assert "41 of 69" not in interrupted


def test_the_status_and_the_export_of_an_unconfirmed_study_say_that_it_is():
    study = simulator.run(simulator.World(), trials=1)

    assert "resume simulated --budget" in " ".join(shown(show_status, study).split())
    assert "unconfirmed, since nothing has beaten it yet" in export_comment(study, 0)


def test_the_list_has_a_line_for_each_study_or_says_how_to_start_one():
    assert re.search(r"made-up\s+finished\s+17\s+1h 56m", shown(show_studies, [studies.finished()]))
    assert "autotune study start" in shown(show_studies, [])


def test_a_probe_shows_its_figures_its_failures_and_the_arena_table():
    text = " ".join(shown(show_probe, studies.probed()).split())

    assert re.search(r"mixed\s+1\s+0\s+4\.\d\d s\s+180 ms\s+(49|50)\.\d\s+50\.0\s+4,000", text)
    for told in (
        "67% of 900 drafted tokens accepted; by position 80%, 56%",
        "(2 of 2 requests)",
        "FAILED",
        "[bold red]x[/oops]",
        "TC-34 (safety)",
    ):
        assert told in text
    assert "tg200 @ d4096 (c2)" in text
    assert "\x1b" not in text


def test_a_long_link_is_not_broken_across_lines():
    link = "http://127.0.0.1:5000/" + "x" * 100

    assert link in shown(screen.say, f"The front:\n  {link}", terminal=True)


@pytest.mark.parametrize(
    ("goal", "words"),
    [
        (Goal(budget_s=3600, trials=100), "by 23:32 (in 32m 40s)"),
        (Goal(budget_s=3600, trials=6), "at about 23:13 (in 13m 40s)"),
        (Goal(budget_s=86400, until=datetime(2026, 3, 3, 7).timestamp()), "by 07:00 tomorrow (in 8h)"),
        (Goal(budget_s=60), ""),
        (Goal(budget_s=1e15), ""),
    ],
)
def test_the_end_is_the_time_of_day_of_the_nearest_limit(goal, words):
    study = studies.study_of(*studies.finished().trials[:4], state="running", goal=goal)

    assert ending(study, datetime(2026, 3, 2, 23).timestamp()) == words


def test_only_good_news_is_green():
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", _environ={"TERM": "xterm"})

    screen.show(console, [Table([{"Turn": Toned("6 s", "good"), "First": Toned("3 s", "bad")}], marked=0)])

    assert re.search(r"32m *6 s.*31m *3 s", console.file.getvalue())


def test_a_table_that_cannot_fit_keeps_every_figure_whole():
    row = {f"Column{number}": f"{number}23,456,789" for number in range(1, 10)}

    text = shown(screen.show, [Table([row])])

    assert all(figure in text for figure in row.values())


def stages():
    """A study resumed after trial 3, as it boots, checks and ends trial 4."""
    *before, last = studies.finished().trials[:5]
    steps = [[], *([replace(last, outcome=None, phase=phase)] for phase in ("boot", "checks", "checks")), [last]]
    return [studies.study_of(*before, *step, state="running") for step in steps]


def test_without_a_terminal_progress_is_one_plain_line_for_each_event():
    console = console_of()
    with Progress(console) as progress:
        for study in stages():
            progress.update(study)
        progress.say("[red]as typed")

    text = console.file.getvalue()
    assert text.startswith("trial 4 (kv_cache_dtype=fp8_e4m3, mtp x2): booting\n")
    assert text.count("trial 4: quick checks\n") == 1
    assert too_wide(text) == []
    words = " ".join(text.split())
    assert re.search(r"measured in 6m 50s: decode 6\d\.\d tok/s, turn [\d.]+ s, quality \d", words)
    assert re.search(r"5 trials in 34m 10s of 8h; ends by .* \(in 7h 25m\)\. Best so far: trial 4", words)
    best = words.partition("Best so far:")[2].removesuffix("[red]as typed")
    assert best in " ".join(shown(show_status, stages()[-1]).split())
    assert text.endswith("[red]as typed\n")


def test_a_resumed_baseline_tells_its_steps_now_and_then_and_its_result():
    baseline = studies.finished().trials[0]
    again = replace(baseline, started_at=baseline.ended_at, ended_at=baseline.ended_at + 60)
    console, clock = console_of(), [0.0]
    with Progress(console, lambda: clock[0]) as progress:
        progress.update(studies.study_of(replace(baseline, outcome="interrupted")))
        for done in range(1, 8):
            clock[0] += 10
            progress.update(studies.study_of(replace(again, outcome=None, phase="suite", progress=(done, 69))))
        progress.update(studies.study_of(again))

    assert re.findall(r"(\d+) of 69", console.file.getvalue()) == ["1", "4", "7"]
    assert "trial 0 (your recipe) measured in 1m" in console.file.getvalue()


def test_on_a_terminal_the_phase_and_the_time_left_stay_in_view_and_the_clock_runs():
    console, now = console_of(terminal=True), [0.0]
    with Progress(console, lambda: now[0]) as progress:
        progress.update(stages()[2])
        now[0] = 600.0
        progress.say("anything, to redraw")
    text = console.file.getvalue()

    assert "[16m 50s] trial 4 (kv_cache_dtype=fp8_e4m3, mtp x2): quick checks" in text
    assert "(in 7h 15m)" in text
    assert "trial-004.log" in text.replace("\n", "")
    assert "Best so far" in text
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l"), "the cursor is left hidden"


def test_a_result_is_told_once_however_many_threads_report_it():
    console = console_of()
    with Progress(console) as progress, ThreadPoolExecutor(4) as pool:
        progress.update(stages()[0])
        list(pool.map(progress.update, stages() * 3))

    assert console.file.getvalue().count("measured in") == 1


def test_acceptance_by_position_comes_with_the_drafted_tokens_of_every_boot_that_it_rests_on():
    study = studies.finished()
    drafting = [t for t in study.trials if t.outcome == "measured" and t.settings.get("speculative_method") == "mtp"]

    assert f"(from {900 * len(drafting):,} drafted tokens)" in " ".join(shown(show_study, study).split())
