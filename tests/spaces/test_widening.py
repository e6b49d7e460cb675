"""What joins a shipped space because of the recipe, the host's disk and the workload."""

import pytest

from autotune.errors import InputError
from autotune.records import ModelFacts
from autotune.space import DRAFTER, METHOD, TOKENS
from autotune.spaces.fit import fit_space
from autotune.spaces.relatives import Relative, family, find_relatives, named_relatives
from autotune.spaces.widen import Prospects
from tests.support.commands import DENSE, GGUFS, HYBRID, LLAMA, SGLANG, VLLM, launch, recipe

BATCH, SEQUENCES = "--max-num-batched-tokens", "--max-num-seqs"
SHAPE = {"hidden_size": 4096, "vocab_size": 1000}
HERON = ModelFacts({**SHAPE, "num_hidden_layers": 40})
ITS_DRAFTER = ModelFacts({**SHAPE, "num_target_layers": 40, "block_size": 8, "dflash_config": {}}, size_bytes=5)
ON_DISK = Relative("lab/tiny-DFlash", "dflash", 15, on_disk=True)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def fitted(command, space=None, facts=HYBRID, **prospects):
    return fit_space(recipe(command), space, {}, facts, origin="s.yaml", prospects=Prospects(**prospects))


def knobs(command, space=None, facts=HYBRID, **prospects):
    return {knob.param: knob for knob in fitted(command, space, facts, **prospects).space.knobs}


def test_token_counts_can_go_on_beyond_the_edge_and_a_short_dflash_draft_is_lengthened():
    found = knobs(f"{VLLM} {SEQUENCES} 4 -sc.method dflash -sc.model acme/draft -sc.{TOKENS} 3")
    assert (found[f"{TOKENS}[mtp]"].values, found[f"{TOKENS}[mtp]"].beyond) == ((1, 2, 3, 4), (5, 6, 8, 10, 12, 16))
    assert found[f"{TOKENS}[dflash]"].values == (2, 3, 4, 6, 8, 12)


def test_further_counts_obey_the_same_rules_as_listed_ones():
    assert knobs(VLLM, facts=ModelFacts({"num_nextn_predict_layers": 4}))[f"{TOKENS}[mtp]"].beyond == (8, 12, 16)
    assert knobs(f"{VLLM} --max-cudagraph-capture-size 8")[f"{TOKENS}[mtp]"].beyond == (5, 6)


def test_dspark_keeps_to_whole_blocks():
    counts = knobs(f"{VLLM} {SEQUENCES} 4 -sc.method dspark -sc.{TOKENS} 5")[f"{TOKENS}[dspark]"]
    assert (counts.values, counts.beyond) == ((5, 10), (15,))


def test_float16_is_booted_once_unless_it_is_the_recipes_own():
    assert knobs(VLLM)["dtype"].once == ("float16",)
    assert knobs(f"{VLLM} --dtype float16")["dtype"].once == ()


@pytest.mark.parametrize(
    ("demand", "sequences"), [({"streams": 6}, (2, 8, 16)), ({"prompt_tokens": 16_000}, (2, 4, 8)), ({}, None)]
)
def test_batching_joins_the_default_for_several_streams_or_long_prompts(demand, sequences):
    found = knobs(f"{VLLM} {SEQUENCES} 2", **demand)
    assert (found[SEQUENCES].values if BATCH in found else None) == sequences


@pytest.mark.parametrize("own", ["", f"{SEQUENCES} 16"])
def test_the_default_space_never_takes_seats_away(own):
    found = knobs(f"{VLLM} {own}", streams=6)
    assert BATCH in found
    assert SEQUENCES not in found


def test_the_drafts_sampling_joins_above_temperature_0_for_methods_with_weights():
    sampled = [name for name in knobs(VLLM, samples=True) if "sample" in name]
    assert sampled == ["speculative.draft_sample_method[mtp]"]
    assert not [name for name in knobs(VLLM) | knobs(SGLANG, samples=True) if "sample" in name]


def test_a_drafter_on_disk_joins_with_a_batch_that_has_room_for_its_drafts():
    space = fitted(f"{VLLM} {BATCH} 8192", drafters=(ON_DISK,)).space
    with_it = {(s[TOKENS], s[BATCH]) for s in space.all_settings() if s.get(DRAFTER) == ON_DISK.name}
    assert with_it == {(4, 8192), (8, 8192), *((tokens, 32768) for tokens in (4, 8, 11, 15))}


def test_a_space_that_the_user_wrote_gains_only_what_the_user_adds():
    space = {"dtype": ["auto", "float16"], METHOD: {"mtp": [1, 2]}}
    everything = {"streams": 8, "samples": True, "drafters": (ON_DISK,)}
    assert fitted(VLLM, space, **everything).space == fitted(VLLM, space).space
    assert not any(knob.beyond or knob.once for knob in knobs(VLLM, space).values())
    added = knobs(VLLM, space, added=named_relatives(("eagle3=lab/small",), ("acme/tiny-FP8",), {}))
    assert added["model"].values == ("acme/tiny", "acme/tiny-FP8")
    assert (added[METHOD].values, added[f"{DRAFTER}[eagle3]"].values) == (("none", "mtp", "eagle3"), ("lab/small",))


def test_a_drafter_whose_name_does_not_tell_its_method_is_refused_with_the_fix():
    with pytest.raises(InputError, match="--drafter draft_model=lab/small"):
        named_relatives(("lab/small",), (), {})


@pytest.mark.parametrize(
    ("command", "facts", "knob", "left"),
    [
        (f"{VLLM} --diffusion-config {{}}", HYBRID, METHOD, ("none",)),
        (f"{VLLM} --kv-cache-dtype fp8", ModelFacts({"model_type": "deepseek_v4"}), "kv_cache_dtype", ("fp8",)),
        (LLAMA, ModelFacts(gguf={"heron.nextn_predict_layers": 1}), METHOD, ("none", "mtp", "ngram")),
        (LLAMA, ModelFacts({"num_nextn_predict_layers": 1}, gguf={}), METHOD, ("none", "ngram")),
    ],
)
def test_the_default_space_holds_only_what_can_boot(command, facts, knob, left):
    assert knobs(command, facts=facts)[knob].values == left


def test_a_pipeline_of_sparks_gets_no_drafter():
    space = fit_space(recipe(f"{VLLM} -pp 3"), None, {}, HYBRID, origin="", cluster=True).space
    assert {settings[METHOD] for settings in space.all_settings()} == {"none", "ngram"}


def test_a_recipe_that_leaves_vllm_all_the_memory_is_warned():
    assert any("--gpu-memory-utilization" in note for note in fitted(VLLM, facts=DENSE).notes)
    assert not fitted(f"{VLLM} --kv-cache-memory 5G", facts=DENSE).notes


def test_llama_cpps_made_up_acceptance_is_never_proposed():
    assert knobs(LLAMA, {"--spec-synth-len": [3.5], "-t": [1]}, GGUFS)["--spec-synth-len"].values == (None,)


@pytest.mark.parametrize(
    "names",
    [
        ("Qwen/Qwen3.6-35B-A3B-FP8", "Intel/Qwen3.6-35B-A3B-int4-AutoRound", "z-lab/Qwen3.6-35B-A3B-DFlash"),
        (
            "/hub/models--unsloth--Heron-27B-NVFP4/snapshots/739a",
            "/m/Heron-27B-UD-Q4_K_XL.gguf",
            "x/Heron-27B-GGUF:Q8_0",
        ),
        ("meta-llama/Llama-3.1-8B-Instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"),
        ("nvidia/Gemma-4-26B-A4B-NVFP4", "google/gemma-4-26B-A4B-it-assistant"),
    ],
)
def test_one_models_checkpoints_and_drafters_are_known_by_their_names(names):
    assert len(set(map(family, names))) == 1


def test_other_models_are_told_apart():
    names = ("Qwen3.5-27B", "Qwen3.6-27B", "Qwen3-8B", "Qwen3.8-27B", "Qwen3-8B-Base", "Qwen3-Coder-Next", "Qwen3-Next")
    assert len(set(map(family, names))) == len(names)


def relatives(command, cache):
    return {relative.name: relative for relative in find_relatives(recipe(command), launch(command), HERON, cache)}


def test_the_hosts_cache_gives_drafters_and_checkpoints_whose_names_and_shapes_fit():
    cache = {
        "acme/Heron-30B-FP8": HERON,
        "lab/Heron-30B-NVFP4": HERON,
        "lab/Heron-30B-GGUF": ModelFacts(files=("Heron-30B-Q8_0.gguf",)),
        "lab/Egret-30B": HERON,
        "lab/Heron-30B-DFlash": ITS_DRAFTER,
        "lab/Egret-30B-DFlash": ITS_DRAFTER,
        "lab/Heron-30B-eagle3": ModelFacts({**SHAPE, "hidden_size": 2048}),
    }
    found = relatives("vllm serve acme/Heron-30B-FP8", cache)
    assert {name: (it.method, it.tokens, it.is_certain) for name, it in found.items()} == {
        "lab/Heron-30B-NVFP4": (None, None, True),
        "lab/Heron-30B-DFlash": ("dflash", 7, True),
        "lab/Egret-30B-DFlash": ("dflash", 7, False),
    }
    assert list(relatives("llama-server -m /m/Heron-30B-Q4_0.gguf", cache)) == ["lab/Heron-30B-GGUF:Q8_0"]


def test_community_recipes_and_the_shipped_table_name_what_could_be_downloaded(home):
    folder = home / ".cache/sparkrun/registries/club"
    folder.mkdir(parents=True)
    for model, drafter in (("Heron-30B-AWQ", "wing"), ("Egret-30B", "beak")):
        command = f"vllm serve {{model}} -sc.method eagle3 -sc.model lab/{drafter}"
        (folder / f"{drafter}.yaml").write_text(f"model: lab/{model}\ncontainer: x\ncommand: {command}", "utf-8-sig")
    (folder / "broken.yaml").write_text("model: acme/Heron-30B\ncommand: [")
    found = relatives("vllm serve acme/Heron-30B", {})
    assert [it.flag for it in found.values()] == ["--checkpoint lab/Heron-30B-AWQ", "--drafter eagle3=lab/wing"]
    assert found["lab/Heron-30B-AWQ"].source == "the recipe @club/wing"
    shipped = relatives("vllm serve Qwen/Qwen3.8-27B-FP8", {})
    assert "incoai/Qwen3.8-27B-DFlash2" in shipped
    assert not {"Qwen/Qwen3.8-27B-FP8", "RadixArk/Qwen3.8-27B-DSpark"} & shipped.keys()
