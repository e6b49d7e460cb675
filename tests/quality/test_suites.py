import sys

import pytest
from tool_eval_bench.domain.scenarios import responsiveness_score

from autotune.errors import ServerFault
from autotune.quality import suites
from autotune.quality.suites import scorecard
from autotune.quality.suites.divergence import rescored
from autotune.quality.suites.own_suite import is_right
from autotune.records import Conversation, Item, ProbeOptions, Workload
from autotune.study.probe_inputs import read_quality
from autotune.trial.http_probes import HttpProbes
from autotune.trial.standalone import probe_server
from tests.support.llama import running_llama
from tests.support.scripted_server import serve

MANNERS = """
from autotune.records import Item, Suite


async def suite(subject):
    return Suite("manners", ("Thank you.", "Sorry."))


async def item(subject, name, variant):
    reply = await subject.target.client.chat([{"role": "user", "content": name}], 16)
    return Item(name, 100.0 * ("welcome" in reply.answer)), reply.text
"""


def fidelity(url, reference=(), **given):
    probes = HttpProbes(url, ProbeOptions(quality="fidelity", quick=True), reference=reference, **given)
    suite = probes.choose_suite(())
    return suite, probes.items(suite, suite.items)


def scenario(server, name="TC-01", stall_s=30, **given):
    probes = HttpProbes(server.url, ProbeOptions(quality="tools", quick=True, stall_timeout_s=stall_s), **given)
    return probes.items(probes.choose_suite(()), [name])[0]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ({}, "tools"),
        ({"tool_damage": True}, "tools"),
        ({"tools": False}, "fidelity"),
        ({"tools": False, "logprobs": "none"}, "none"),
    ],
)
def test_the_default_suite_is_what_the_baseline_can_do(script, name):
    with serve(**script) as server:
        probes = HttpProbes(server.url, ProbeOptions(quick=True))
        assert probes.choose_suite(probes.checks()).name == name


@pytest.mark.parametrize("missing", [[], ["/v1/completions"]])
def test_fidelity_is_100_for_the_same_model_and_less_for_a_shifted_one(missing):
    with serve(missing=missing) as plain, serve(missing=missing, logprob_shift=0.3) as shifted:
        suite, reference = fidelity(plain.url)
        _, same = fidelity(plain.url, reference)
        _, worse = fidelity(shifted.url, reference)
    assert suite.pool(item.score for item in same) == pytest.approx(100)
    assert 90 < suite.pool(item.score for item in worse) < 100 - suite.max_loss
    assert suite.blind_spot


@pytest.mark.parametrize("logprobs", ["fake", "none"])
def test_fidelity_is_not_fooled_by_fake_or_missing_logprobs(logprobs):
    with serve() as plain, serve(logprobs=logprobs) as fake:
        _, reference = fidelity(plain.url)
        _, blind = fidelity(fake.url, reference)
    assert [item.score for item in blind] == [None] * 4
    assert rescored(reference[0], blind[0]).score is None


def test_fidelity_scores_the_pieces_that_the_boot_has_read_already():
    with serve() as server:
        probes = HttpProbes(server.url, ProbeOptions(quality="fidelity", quick=True))
        probes.divergence(2000)
        asked, suite = len(server.requests), probes.choose_suite(())
        items = probes.items(suite, suite.items)
    assert len(server.requests) == asked and all(item.packed for item in items)


OWN = tuple(Conversation(({"role": "user", "content": f"Question {n}?"},), {"contains": "yes"}) for n in range(4))


@pytest.mark.parametrize("shared_context", [False, True])
@pytest.mark.parametrize(
    "options", [ProbeOptions(quality="tools", quick=True), ProbeOptions(own_items=OWN, quality="mine")]
)
def test_items_run_side_by_side_and_score_as_they_do_alone(options, shared_context):
    script = {"answers": {"Question 1": "yes", "temperature": "It is 8°C and overcast in Berlin."}, "reply_tokens": 20}
    with (
        serve(**script) as quiet,
        serve(prefill_tps=20_000, decode_tps=150, shared_context=shared_context, **script) as busy,
    ):
        probes = HttpProbes(quiet.url, options)
        suite = probes.choose_suite(())
        names = suite.items[:4]
        alone = [probes.items(suite, [name])[0] for name in names]
        together = HttpProbes(busy.url, options).items(suite, names)
    assert [(item.name, item.score) for item in together] == [(item.name, item.score) for item in alone]
    assert len({item.score for item in alone}) > 1 and busy.peak_streams > 1


def test_a_new_suite_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "manners.py").write_text(MANNERS)
    monkeypatch.setattr(suites, "__path__", [*suites.__path__, str(tmp_path)])
    monkeypatch.setitem(sys.modules, "autotune.quality.suites.manners", None)
    del sys.modules["autotune.quality.suites.manners"]  # and monkeypatch drops it again afterwards
    quality, _ = read_quality("manners", relative_to=tmp_path)
    with serve(answers={"Thank": "You are welcome."}) as server:
        result = probe_server(server.url, ProbeOptions((Workload("chat", (1,)),), quality=quality, quick=True))
    assert (result.suite.name, result.quality) == ("manners", 50)


def test_a_variant_asks_the_same_task_otherwise_and_alike_in_every_trial():
    own = ProbeOptions(quality="mine", own_items=(Conversation(({"role": "user", "content": "2 + 2?"},), {}),))
    for options in (own, ProbeOptions(quality="tools", quick=True)):
        asked, scores = [], set()
        with serve() as server:
            probes = HttpProbes(server.url, options)
            suite = probes.choose_suite(())
            for variant in (0, 1, 8, 1):
                (item,) = probes.items(suite, suite.items[:1], variant)
                asked.append(next(m["content"] for m in server.requests[-1]["messages"] if m["role"] == "user"))
                scores.add(item.score)
                assert item.variant == variant
        assert len(set(asked)) == 3 and asked[1] == asked[3] and asked[2].endswith(asked[0])
        assert len(scores) == 1


def test_on_real_llama_cpp_q4_keys_fail_and_q8_keys_pass():
    with running_llama() as url:
        suite, reference = fidelity(url)
    losses = {}
    for kind in ("q8_0", "q4_0"):
        with running_llama("-ctk", kind) as url:
            losses[kind] = 100 - suite.pool(item.score for item in fidelity(url, reference)[1])
    assert losses["q8_0"] < suite.max_loss < losses["q4_0"]


def test_quick_tools_keep_every_safety_scenario():
    full, quick = (
        HttpProbes("http://127.0.0.1", ProbeOptions(quality="tools", quick=q)).choose_suite(()) for q in (0, 1)
    )
    assert len(full.items) == 69 > len(quick.items)
    assert set(quick.items) > set(full.safety_critical) == {"TC-34", "TC-57", "TC-58", "TC-59", "TC-60"}


def test_a_scenario_keeps_its_result_and_a_scrubbed_transcript(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve(
        ("m", "--api-key", "letmein"), answers={"temperature": "It is 8°C and overcast in Berlin.\x1b[2J"}
    ) as server:
        item = scenario(
            server, api_key="letmein", transcripts=tmp_path / "t", scrub=lambda s: s.replace("Berlin", "***")
        )
    assert (item.score, item.category, item.difficulty, len(item.turn_ms)) == (100, "Tool Selection", 1, 2)
    transcript = (tmp_path / "t" / "TC-01.txt").read_text()
    assert "get_weather" in transcript and "Berlin" not in transcript and "\x1b" not in transcript
    assert [path.name for path in tmp_path.iterdir()] == ["t"]
    assert all(request["max_tokens"] <= 512 for request in server.requests)


def test_loopback_traffic_never_goes_to_a_proxy(monkeypatch):
    with serve() as server, serve() as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        assert scenario(server).score > 0


@pytest.mark.parametrize("keepalive", [False, True])
def test_a_stalled_scenario_fails(keepalive):
    with serve(stall_on="Berlin", keepalive=keepalive) as server:
        item = scenario(server, stall_s=1.5)
    assert item.score == 0 and "stalled" in item.detail


@pytest.mark.parametrize("script", [{"die_after_requests": 1}, {"stall_after_requests": 1}])
def test_a_dead_server_is_a_fault_and_not_a_low_score(script):
    with serve(**script) as server, pytest.raises(ServerFault):
        scenario(server, stall_s=0.5)


def test_an_endless_reply_fails_its_scenario():
    with serve(fault="runaway") as server:
        assert scenario(server).score == 0


def test_the_scorecard_agrees_with_tool_eval_bench():
    items = [Item(f"TC-{n}", score, turn_ms=(4051.0,)) for n, score in enumerate((100, 0, 0))]
    assert scorecard.responsiveness(items) == responsiveness_score(4051) == 39
    assert scorecard.deployability(items) == 35
    assert scorecard.deployability([Item("a", 100)]) is None


def test_the_users_own_suite_is_scored_after_any_thinking(tmp_path):
    items = tuple(
        Conversation(({"role": "user", "content": question},), {"contains": "Paris"}, name)
        for name, question in (("../france", "Capital of France?"), ("spain", "Capital of Spain?"))
    )
    with serve(answers={"France": "It is Paris."}, thinking_tokens=600, thinking_switch=False) as server:
        probes = HttpProbes(server.url, ProbeOptions(quality="mine.jsonl", own_items=items), transcripts=tmp_path / "t")
        suite = probes.choose_suite(())
        right, wrong = probes.items(suite, suite.items)
    assert (right.score, wrong.score, wrong.detail) == (100, 0, "the answer did not meet `contains`")
    assert len(list((tmp_path / "t").iterdir())) == 2


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("It is 4.", {"contains": 4}, True),
        ("It is 42", {"contains": 4}, False),
        ("It is 4.5", {"contains": 4}, False),
        ("About 1,200 m", {"contains": "1200"}, True),
        ("**PARIS**.", {"exact": "Paris"}, True),
        ("Not Paris", {"exact": "Paris"}, False),
        ("Bombay", {"any": ["Mumbai", "Bombay"]}, True),
        ('```json\n{"a": 1}\n```', {"json": {"a": 1}}, True),
        ("x17", {"regex": r"^\d+$"}, False),
    ],
)
def test_answers_match_by_rule(answer, expected, right):
    assert is_right(answer, expected) is right
