import csv
import re
import resource
from dataclasses import replace

import pytest
from hypothesis import example, given, strategies
from markdown_it import MarkdownIt

from autotune.errors import InputError
from autotune.records import Conversation, Failure, Goal, ProbeOptions, Workload
from autotune.report import markdown, wording
from autotune.report.blocks import Chart, Code, Table, Text
from autotune.report.export_report import write_report
from autotune.report.review import Review
from autotune.report.sections import quality
from tests.report import studies
from tests.report.browser import open_page

FORUM = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = strategies.lists(strategies.sampled_from([*"ab1 _*`~|\\[]()<>#-+=.!&;\n", "&lt;", "```", "123"])).map("".join)


def report(study, format, path):
    return write_report(study, format, path, tuned=studies.TUNED, original=studies.ORIGINAL)


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    return report(studies.hostile(), "html", tmp_path_factory.mktemp("page"))


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_works_offline_at_any_width_and_its_text_stays_text(hostile_page, width):
    with open_page(width, offline=True) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(hostile_page.as_uri())

        assert requests == [hostile_page.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".lead").inner_text().startswith("Use trial 4")
        assert page.locator("script, img, i, a").count() == 0
        assert "<script>alert(1)</script>" in page.locator("pre", has_text="Loading weights").last.text_content()
        assert "$\\no{$<i>Safety" in page.locator("#categories svg").text_content()
        assert page.locator("figure svg").first.bounding_box()["width"] >= 300


def test_the_page_has_every_section_with_the_verdict_and_diff_first(hostile_page):
    text = hostile_page.read_text(encoding="utf-8")

    assert re.findall("<h2>(.*?)</h2>", text)[0] == "The change to the recipe"
    assert text.index("Use trial 4") < text.index("<h2>")
    assert {"pareto-front", "effects-speed", "draft-length-1", "categories", "concurrency-1"} <= set(
        re.findall('<figure id="(.*?)"', text)
    )
    for evidence in (
        *("Deployability", "Responsiveness", "Weakest category", "Pass / partial / fail", "Tier 4"),
        *("Unstable scenarios", "failed TC-34 in 4 of 4 runs", "ValueError: no fp8", "The code is !!!!!!!!"),
        *("sha256:ab12", "c0ffee", "0.20.1", "seed: 7"),
    ):
        assert evidence in text
    assert "\x1b" not in text
    assert "/somewhere/private" not in text


@pytest.mark.parametrize("format", ["html", "markdown"])
@pytest.mark.parametrize(
    ("study", "said"),
    [(studies.study_of(state="running"), "No verdict yet"), (studies.unbootable(), "did not boot")],
    ids=["empty", "failed"],
)
def test_sections_without_data_are_left_out(study, said, format, tmp_path):
    text = write_report(study, format, tmp_path).read_text(encoding="utf-8")

    assert said in text
    assert "How to reproduce it" in text
    assert not any(title in text for title in ("Ranking", "The front", "What each knob does", "Quality in detail"))


def test_a_running_study_says_that_it_may_change(tmp_path):
    text = report(studies.running(), "html", tmp_path).read_text(encoding="utf-8")

    assert "still running" in text
    assert "running (suite)" in text


def test_a_study_of_speed_alone_still_has_a_plot(tmp_path):
    trials = [studies.trial(0, {}, 50, "baseline"), studies.trial(1, studies.FP8, 60)]
    study = studies.study_of(*trials, goal=Goal(objectives=("speed",)))

    assert '<figure id="pareto-front"' in report(study, "html", tmp_path).read_text(encoding="utf-8")


def test_a_markdown_report_has_its_charts_beside_it_and_no_markup_but_its_own(tmp_path):
    post = report(studies.hostile(), "markdown", tmp_path / "new folder" / "my (first) post.md")
    html = FORUM.render(post.read_text(encoding="utf-8"))

    pictures = re.findall('<img src="(.*?)"', html)
    assert len(pictures) >= 5
    assert all((post.parent / name).read_bytes().startswith(b"\x89PNG") for name in pictures)
    assert "<script" not in html
    assert "<em>b</em>" not in html
    assert "+    --kv-cache-dtype fp8_e4m3" in html
    assert "HF_TOKEN=&quot;${HF_TOKEN}&quot;" in html
    assert all(f"Tier {tier}</th>" in html for tier in (1, 2, 3, 4))


def test_the_heatmaps_leave_no_settings_out():
    scored = [
        replace(trial, items=trial.items or studies.finished().trials[1].items) for trial in studies.finished().trials
    ]
    review = Review(studies.study_of(*scored))

    heatmaps = [block for block in quality.details(review) if isinstance(block, Chart)]

    drawn = [name for chart in heatmaps for name in chart.draw.keywords["columns"]]
    assert sorted(drawn) == sorted(["your recipe", *(f"trial {number}" for number in (1, 2, 4, 5, 6, 7, 8, 9))])


@pytest.mark.parametrize("format", ["html", "markdown", "post", "csv"])
def test_no_report_holds_the_owners_prompts_or_the_replies_to_them(format, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.report.canvas._render", lambda chart, **_: b"<svg/>")  # charts draw no such text
    prompt = "Refactor the billing module of project Nightingale before Friday"
    own = Workload("day", prompts=(Conversation(({"role": "user", "content": prompt},)),))
    lines = (f"Received request: {prompt}", "Generated: Nightingale bills monthly")
    died = replace(
        studies.crashed(17, {"dtype": "float16"}), failure=Failure(f"HTTP 500 on {prompt}", "probe", None, lines)
    )
    study = studies.study_of(*studies.finished().trials, died, probes=ProbeOptions((own,)))

    text = report(study, format, tmp_path).read_text(encoding="utf-8")

    assert "Nightingale" not in text
    assert "billing" not in text
    assert "HTTP 500" in text or format == "post"


def test_a_report_that_cannot_be_written_whole_leaves_the_old_one(tmp_path):
    (path := tmp_path / "trials.csv").write_text("the good one")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    study = studies.finished()

    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # as a disk that fills up
    try:
        with pytest.raises(InputError, match=r"trials\.csv"):
            report(study, "csv", path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert [file.read_text() for file in tmp_path.iterdir()] == ["the good one"]


def test_each_row_of_a_table_in_a_post_is_its_own():
    table = Table(
        [{"Rank": "=1", "Gain": "-7%"}, {"Rank": "3", "Gain": ""}, {"Rank": "4", "Gain": ""}], shown=2, marked=1
    )

    assert markdown.render([table]).splitlines()[2:] == ["| =1 | -7% |", "| **3** |  |", "", "*And 1 more row.*"]


@example("123. a")
@example("1.")
@example("-- -")
@example("+")
@given(MARKUP.filter(str.strip))
def test_any_text_comes_out_of_markdown_as_it_went_in(text):
    prose, cell, code = (FORUM.parse(markdown.render([b])) for b in (Text(text), Table([{"a": text}]), Code(text)))

    assert [token.type for token in prose] == ["paragraph_open", "inline", "paragraph_close"]
    for inline in (prose[1], [token for token in cell if token.type == "inline"][-1]):
        assert [(part.type, part.content) for part in inline.children] == [("text", wording.one_line(text))]
    assert [(token.type, token.content) for token in code] == [("fence", f"{text}\n")]


def test_the_spreadsheet_has_a_row_for_each_trial_and_no_formula(tmp_path):
    study = studies.hostile()
    with report(study, "csv", tmp_path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))

    assert [row["number"] for row in rows] == [str(trial.number) for trial in study.trials]
    assert float(rows[4]["speed"]) == pytest.approx(study.trials[4].speed, abs=1e-3)
    assert (rows[3]["outcome"], rows[3]["speed"], rows[3]["quality"]) == ("crashed", "", "")
    assert rows[18]["cause"].startswith("'=1+1")
    assert not [cell for row in rows for cell in (*row, *row.values()) if cell.startswith(tuple("=+-@\t\r"))]


def test_a_path_that_cannot_be_written_is_bad_input(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(InputError, match="Give another path"):
        report(replace(studies.finished(), trials=()), "csv", tmp_path / "file" / "trials.csv")
