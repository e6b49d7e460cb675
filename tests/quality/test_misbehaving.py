"""One whole study, in which each of the faster settings makes the server misbehave in its own way."""

from contextlib import closing

import pytest

from tests.support.owner import AS_PROCESS, RECIPE, Owner

FAULTS = {
    "overlap": {"overlap_damage": "!!!!"},
    "seldom": {"overlap_damage": "stray", "overlap_damage_every": 8, "overlap_damage_from_tokens": 1000},
    "schema": {"schema_whitespace": True},
    "memory": {"out_of_memory_at_streams": 2},
    "dying": {"die_at_streams": 2, "dying_s": 2},
}

pytestmark = pytest.mark.xdist_group("misbehaving")


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    with closing(Owner(tmp_path_factory.mktemp("misbehaving"))) as owner:
        owner.write("recipe.yaml", RECIPE.replace("4096", "8192 --kernel sound"))
        owner.write("space.yaml", f"--kernel: [sound, {', '.join(FAULTS)}]\n")
        rules = [{"when": {"--kernel": name}, "speedup": 3, **fault} for name, fault in FAULTS.items()]
        owner.script(decode_tps=300, rejects=["tools"], rules=rules)
        probes = ("--quick", "--quality", "tools", "--workload", "chat", "--concurrency", 1)
        search = ("--space", "space.yaml", "--sampler", "grid", "--trials", 12)
        owner.verdict = " ".join(
            owner.run("study", "start", "recipe.yaml", *probes, *search, *AS_PROCESS).stdout.split()
        )
        yield owner


@pytest.mark.parametrize(
    ("kernel", "outcome", "cause"),
    [
        ("overlap", "damaged", "failed the overlap check"),
        ("seldom", "damaged", "replies hold stray characters under load"),
        ("schema", "damaged", "failed the json_schema check"),
        ("memory", "crashed", "RuntimeError: Decode out of memory. Try to lower your batch size (at "),
        ("dying", "crashed", "RuntimeError: CUDA error: an illegal memory access"),
    ],
)
def test_a_trial_fails_for_what_its_server_did(owner, kernel, outcome, cause):
    *_, last = (trial for trial in owner.study().trials if trial.settings["--kernel"] == kernel)
    assert (last.outcome, last.cause[: len(cause)]) == (outcome, cause)


def test_none_of_them_wins_and_a_server_that_refuses_tools_is_not_scored(owner):
    assert "Keep your recipe" in owner.verdict
    assert "Not scored: the server refuses tools" in owner.verdict
