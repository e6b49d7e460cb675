import csv
import re
from dataclasses import replace

import pytest
import yaml
from hypothesis import example, given, strategies
from markdown_it import MarkdownIt

from autotune.errors import InputError
from autotune.records import Goal, ModelFacts, Source
from autotune.report import markdown, wording
from autotune.report.blocks import Code, Table, Text
from autotune.report.export_report import write_report
from autotune.report.sections.provenance import space_yaml
from autotune.spaces.fit import design_space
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
        *("Unstable scenarios", "failed TC-34 in 2 of 2 runs", "ValueError: no fp8", "The code is !!!!!!!!"),
        *("sha256:ab12", "c0ffee", "0.20.1", "--seed 7"),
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


def test_the_space_in_the_report_loads_as_the_same_space():
    source = Source("model.yaml", "model: example/model\ncontainer: vllm\ncommand: vllm serve example/model\n")
    methods = {"none": None, "dflash": {"model": "example/drafter", "num_speculative_tokens": {"low": 1, "high": 3}}}
    written = {"prefix_caching": [False, True], "speculative_method": methods, "env.MODE": ["on", "010", None]}

    def designed(mapping):
        return design_space(source, mapping, {}, ModelFacts(), origin="space.yaml").space

    assert designed(yaml.safe_load(space_yaml(designed(written)))) == designed(written)


def test_a_running_study_says_that_it_may_change(tmp_path):
    text = report(studies.running(), "html", tmp_path).read_text(encoding="utf-8")

    assert "still running" in text
    assert "running (checks)" in text


def test_a_study_of_speed_alone_still_has_a_plot(tmp_path):
    trials = [studies.trial(0, {}, 50, "baseline"), studies.trial(1, studies.FP8, 60)]
    study = studies.study_of(*trials, goal=Goal(objectives=("speed",)))

    assert '<figure id="pareto-front"' in report(study, "html", tmp_path).read_text(encoding="utf-8")


def test_a_post_has_its_charts_beside_it_and_no_markup_but_its_own(tmp_path):
    post = report(studies.hostile(), "markdown", tmp_path / "new folder" / "my (first) post.md")
    html = FORUM.render(post.read_text(encoding="utf-8"))

    pictures = re.findall('<img src="(.*?)"', html)
    assert len(pictures) >= 5
    assert all((post.parent / name).read_bytes().startswith(b"\x89PNG") for name in pictures)
    assert "<script" not in html
    assert "<em>b</em>" not in html
    assert "+    --kv-cache-dtype fp8_e4m3" in html
    assert "HF_TOKEN=&quot;${HF_TOKEN}&quot;" in html
    assert all(f"Tier {tier}</td>" in html for tier in (1, 2, 3, 4))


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
        report(replace(studies.night(), trials=()), "csv", tmp_path / "file" / "trials.csv")
