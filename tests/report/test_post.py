import re
from dataclasses import replace

import pytest

from autotune.analysis.findings import Avoid
from autotune.records import Conversation, LaunchOptions, Pins, ProbeOptions, Turn, Workload
from autotune.report.export_report import write_report
from autotune.report.post import post
from autotune.report.review import Review
from autotune.report.sections import ranking
from autotune.report.verdict import export_comment
from autotune.space import METHOD
from tests.report import studies
from tests.support.simulator import World, run


def posted(review):
    return post(review, lambda chart: f"{chart.name}.png")


def assert_fits_a_forum(text):
    assert len(text.splitlines()) < 60
    assert text.count("![") <= 2
    assert not re.search(r"trials? #?\d|\byour\b|baseline", text, re.IGNORECASE)


def test_a_post_has_the_setup_the_ranking_its_legend_what_to_avoid_and_the_command(tmp_path):
    machine = {"hostname": "secret-spark", "gpu": "NVIDIA GB10", "driver": "580.95"}
    study = replace(
        studies.finished(), pins={"local": Pins({"vllm-node:latest": "sha256:" + "ab12" * 16}, {}, machine)}
    )

    path = write_report(study, "post", tmp_path)

    text = path.read_text(encoding="utf-8")
    assert_fits_a_forum(text)
    for words in (
        *("NVIDIA GB10, driver 580.95", "vllm-node:latest (ab12ab12ab12)", "example/model-35b"),
        *(
            "| Row | Score | Min | Max | Runs | tok/s | TTFT | Prefill, tok/s |",
            "What changes: kv_cache_dtype auto -> fp8_e4m3",
        ),
        "- A: kv_cache_dtype auto -> fp8_e4m3; speculative_method none -> mtp, 2 tokens (the winner)",
        *("Use row A", "Avoid ", "vllm serve example/model-35b", "--kv-cache-dtype fp8_e4m3", "Not shown: "),
    ):
        assert words in text
    assert "secret-spark" not in text
    pictures = re.findall(r"!\[.*\]\((.*)\)", text)
    assert sorted(file.name for file in tmp_path.glob("*.png")) == sorted(pictures) != []


def test_a_post_describes_the_workload_by_its_sizes_and_gives_a_command_with_no_host():
    recorded = Workload("mixed", file="day.jsonl", prompts=(Conversation((), turns=(Turn({}),)),))
    study = replace(studies.finished(), probes=ProbeOptions((recorded,)), launch=LaunchOptions(hosts=("secret-spark",)))

    text = posted(studies.concluded(study=replace(study, asked={"space": "wide"})))

    assert "recorded traffic at 1 stream, depth 0; prompts of 700 tokens; replies of 200 tokens" in text
    assert re.search(r"autotune study start model.yaml .*--workload day.jsonl .*--space wide", text, re.DOTALL)
    assert text.count("day.jsonl") == 1
    assert "secret-spark" not in text


@pytest.mark.parametrize("study", [studies.comparison, studies.running, studies.unbootable, studies.hostile])
def test_any_study_makes_a_post(study):
    assert_fits_a_forum(posted(Review(study())).replace("![i]", ""))


def test_a_post_with_much_to_say_still_fits_and_names_rows_for_trials():
    study = studies.finished()
    flags = tuple(word for number in range(200) for word in (f"--flag-{number}", "a-value"))
    study = replace(study, trials=tuple(replace(trial, argv=("vllm", *flags)) for trial in study.trials))
    avoid = tuple(Avoid({f"--knob-{number}": 1}, "crashed", "no kernel", (3,)) for number in range(30))
    cells = studies.choice(1, 4, 1.4, 1.4), studies.choice(8, 1, 1.1, 0.9)

    text = posted(studies.concluded(study=study, avoid=avoid, cells=cells, alarm="Your recipe fails most scenarios."))

    assert_fits_a_forum(text)
    assert all(words in text for words in ("--knob-29", "--flag-199", "use row B", "The original recipe fails"))


def test_the_post_and_the_export_say_that_the_machine_was_not_steady():
    study = run(World(gains=[({"--fused": True}, 2)], drift_per_hour=-0.1, boot_s=600), trials=12)
    review = Review(study)

    assert "so the machine was not steady" in posted(review)
    assert "so the machine was not steady" in export_comment(study, review.verdict.trial)


def test_tries_make_a_table_of_combinations_and_are_all_in_the_post():
    slow, waiting = {METHOD: "ngram", "--eager": True}, {**studies.BASELINE, "--block-size": 64}
    tried = studies.trial(17, slow, 20, "try")
    review = Review(studies.study_of(*studies.finished().trials, tried, tries=(tried.settings, waiting)))

    table, _ = ranking.tries(review)

    names = ["your recipe", "speculative_method=ngram, --eager=true", "--block-size=64 (not run yet)"]
    assert [row["Combination"] for row in table.rows] == names
    assert table.rows[1]["Gain"].tone == "bad"
    assert "speculative_method none -> ngram; --eager true" in posted(review)
