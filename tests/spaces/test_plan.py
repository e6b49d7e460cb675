"""A plan and a new study, from the command line."""

import json
import shlex
import subprocess

import pytest

from autotune.errors import InputError
from autotune.recipes import read_source, render, write_back
from autotune.space import METHOD, TOKENS
from autotune.spaces.file import MOST_KNOBS
from autotune.study.options import read_options
from autotune.study.setup import launch_of, set_up_study, settings_for_try
from autotune.study.study_file import StudyRequest
from tests.support.owner import AS_PROCESS, RECIPE, Owner

LONG_JSON = {f"a_rather_long_key_{number}": "some, text" for number in range(6)}


@pytest.fixture
def owner(tmp_path, monkeypatch):
    owner = Owner(tmp_path)
    owner.env["HF_HUB_CACHE"] = str(tmp_path / "hub")
    for name in ("HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, owner.env[name])
    yield owner
    owner.close()


def plan(owner, *words, **options):
    return owner.read("study", "plan", *words, *AS_PROCESS, **options)


def cache(owner, name, config):
    repository = f"hub/models--{name.replace('/', '--')}"
    owner.write(f"{repository}/refs/main", "abc")
    owner.write(f"{repository}/snapshots/abc/config.json", json.dumps(config))
    owner.write(f"{repository}/snapshots/abc/model.safetensors", "0" * 2_000_000)


def new_study(owner, **options):
    return set_up_study(StudyRequest((str(owner.folder / "recipe.yaml"),), read_options(options, folder=owner.folder)))


def test_a_drafter_on_disk_is_tried_and_another_checkpoint_is_offered_with_the_flag_that_adds_it(owner):
    for name in ("acme/tiny", "lab/tiny-DFlash", "lab/tiny-NVFP4"):
        cache(owner, name, {"hidden_size": 64})
    found = json.loads(plan(owner, "recipe.yaml", "--json").stdout)
    assert ("lab/tiny-DFlash",) in [tuple(knob["values"]) for knob in found["space"]]
    [offer] = found["offers"]
    assert (offer["flag"], offer["size_bytes"]) == ("--checkpoint lab/tiny-NVFP4", 2_000_000)
    text = plan(owner, "recipe.yaml", *offer["flag"].split()).stdout
    assert "model: acme/tiny*, lab/tiny-NVFP4" in text
    assert "You could add" not in text


def test_the_plan_fits_80_columns_and_its_command_still_pastes(owner):
    owner.write("recipe.yaml", f"{RECIPE.rstrip()} --hf-overrides '{json.dumps(LONG_JSON)}' --sizes {'1024 ' * 30}\n")
    text = plan(owner, "recipe.yaml", "--target", "ttft_p90<2s", "--set", "kv_cache_dtype=fp8").stdout
    assert max(map(len, text.splitlines())) <= 80
    for expected in ("plain settings", "p90 ttft under 2 s", "--max-num-batched-tokens: unset*", "fast loader"):
        assert expected in " ".join(text.split())
    assert not {"baseline", "reference"} & set(text.lower().split())
    recipe = next(section for section in text.split("\n\n") if section.startswith("Your recipe runs"))
    words = shlex.split(recipe.split(":\n", 1)[1].replace("\\\n", ""))
    assert json.loads(words[words.index("--hf-overrides") + 1]) == LONG_JSON
    assert words.count("1024") == 30


def test_a_comparison_has_a_plan_and_keeps_the_knobs_in_which_its_recipes_differ(owner):
    other = RECIPE.replace("--max-model-len 4096", "--max_model_len=4096 --enforce-eager -sc.method ngram")
    other = other.replace("ngram", "ngram -sc.num_speculative_tokens 3")
    owner.write("other.yaml", other.replace("port: 8000", "port: 9"))
    recipes = json.loads(plan(owner, "recipe.yaml", "other.yaml", "--json").stdout)["recipes"]
    assert {entry["label"]: entry["knobs"] for entry in recipes} == {
        "recipe": {METHOD: "none", "--enforce-eager": False},
        "other": {METHOD: "ngram", "num_speculative_tokens": 3, "--enforce-eager": True},
    }
    text = " ".join(plan(owner, "recipe.yaml", "other.yaml").stdout.split())
    assert "other: speculative_method none -> ngram, 3 tokens; --enforce-eager false -> true" in text


def test_too_many_knobs_are_refused_with_the_limit(owner):
    owner.write("space.yaml", "".join(f"--flag-{number}: [1, 2]\n" for number in range(MOST_KNOBS + 1)))
    assert f"the limit is {MOST_KNOBS}" in plan(owner, "recipe.yaml", "--space", "space.yaml", exits=2).stderr


@pytest.mark.parametrize(
    "value",
    ['{"auth": {"api_key": "SECRET"}, "eos_token": "</s>"}', '{"apiKey":"SECRET"}', "user=me,password=SECRET"],
)
def test_a_secret_inside_a_set_value_reaches_the_server_and_is_stored_and_exported_as_a_reference(owner, value):
    secret = "hunter2222"
    new = new_study(owner, set={"--extra": value.replace("SECRET", secret)})
    launch = launch_of(new.study, new.study.baseline)
    exported = write_back(new.study.source_of({}), launch, format=None, comment="", folder=owner.folder).text
    assert secret not in repr(new.study) + repr(launch) + exported
    again = render(read_source(str(owner.write("tuned.yaml", exported)))[0])
    for script in (launch.script(), again.script()):
        shell = f'vllm() {{ printf %s "${{@: -1}}"; }}; {script}'
        got = subprocess.run(["/bin/bash", "-c", shell], env=dict(new.lifted), capture_output=True, text=True).stdout
        assert got == value.replace("SECRET", secret)


def test_a_secret_inside_a_value_of_a_space_is_refused_and_not_repeated(owner):
    owner.write("space.yaml", "--extra: [{auth: {api_key: hunter2222}}]")
    refusal = plan(owner, "recipe.yaml", "--space", "space.yaml", exits=2).stderr
    assert "secret" in refusal
    assert "hunter2222" not in refusal


def test_the_owners_own_idea_is_put_in_the_spaces_words_and_may_lie_outside_it(owner):
    study = new_study(owner, space="space.yaml").study
    assert settings_for_try(study, {"kv_cache_dtype": "fp8"}) == {**study.baseline, "kv_cache_dtype": "fp8_e4m3"}
    outside = settings_for_try(study, {METHOD: "mtp", TOKENS: "7", "--seed": "3"})
    assert outside == {**study.baseline, METHOD: "mtp", TOKENS: 7, "--seed": 3}
    for sets, advice in (({TOKENS: "7"}, "needs a speculative method"), ({"--api-key": "hunter2222"}, "secret")):
        with pytest.raises(InputError, match=advice):
            settings_for_try(study, sets)
