import codecs
from pathlib import Path

import pytest

from autotune.errors import InputError
from autotune.spelling import duration_s
from autotune.study.options import Options, read_options
from autotune.study.study_file import read_request

STUDY = "recipe: recipes/tiny.yaml\nbudget: 8h\nhosts: [spark-a, me@spark-b]\nset:\n  kv_cache_dtype: fp8\n"


def read(tmp_path, text, **flags):
    (tmp_path / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_request(str(tmp_path / "study.yaml"), read_options(flags))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("20m", 1200), ("8h", 28800), (45, 45), ("1.5h", 5400), ("1h30m", 5400), ("8 Hours", 28800)],
)
def test_durations(text, seconds):
    assert duration_s(text) == seconds


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + STUDY.replace("\n", "\r\n").encode(),
        STUDY.encode("utf-16"),
        STUDY.replace("  kv", "\u00a0\u00a0kv").replace("8h", "\u201c8h\u201d"),
        STUDY.replace("hosts: [spark-a, me@spark-b]", "host: spark-a, me@spark-b"),
        STUDY.replace("\n  kv_cache_dtype: fp8", " [kv_cache_dtype=fp8]"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    request = read(tmp_path, saved)
    assert request.options == Options(budget=28800, hosts=("spark-a", "me@spark-b"), set={"kv_cache_dtype": "fp8"})
    assert (request.recipes, request.folder) == (("recipes/tiny.yaml",), tmp_path)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("boot-timeout: 8:00", "found '8:00'. Give a duration"),
        ("trials: 0", "trials: found 0"),
        ("trials: yes", "trials: found True"),
        ("max_loss: lots", "max_loss: found 'lots'"),
        ("sampler: tep", "Give one of default, tpe"),
        ("objectives: [speed, qualty]", "Did you mean 'quality'?"),
        ("name: ../elsewhere", "name: found"),
        ("host: spark-c", "a second time"),
        ("budget: 1h", "given twice"),
        ("workloads: [chat, chat]", "given twice"),
    ],
)
def test_a_wrong_value_names_the_file_the_key_and_the_fix(tmp_path, line, named):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, f"{STUDY}{line}\n")
    assert "study.yaml" in str(refusal.value)
    assert named in str(refusal.value)


def test_a_host_is_never_an_option_of_ssh():
    with pytest.raises(InputError, match="--host"):
        read_options({"host": ["-oProxyCommand=true"]})


def test_a_misspelt_recipe_key_is_not_taken_for_a_recipe(tmp_path):
    with pytest.raises(InputError, match="no `recipe` key"):
        read(tmp_path, STUDY.replace("recipe:", "recipie:"))


def test_flags_override_the_file_and_each_has_its_own_folder(tmp_path):
    text = f"{STUDY}space: spaces/mine.yaml\nstorage: here.db\n"
    options = read(tmp_path, text, budget="1h", set=["dtype=half"], tracking_uri="sqlite:///runs.db").options
    assert (options.budget, options.set) == (3600, {"kv_cache_dtype": "fp8", "dtype": "half"})
    assert (options.space, options.storage) == (tmp_path / "spaces/mine.yaml", f"sqlite:///{tmp_path}/here.db")
    assert options.tracking_uri == f"sqlite:///{Path.cwd()}/runs.db"


def test_the_budget_is_four_hours_only_with_neither_limit():
    assert (Options().goal().budget_s, Options(trials=5).goal().budget_s) == (14400, None)
