import pytest

from autotune.errors import AutotuneError, InputError
from autotune.records import ProbeOptions, Workload
from autotune.trial.http_probes import HttpProbes
from autotune.trial.standalone import probe_server
from autotune.trial.sweep import sweep
from tests.support.scripted_server import serve

OPTIONS = ProbeOptions((Workload("long-context"),), quality="none", quick=True)


@pytest.mark.parametrize("ending", ["", "/v1", "/v1/"])
def test_a_server_is_probed_with_or_without_v1(ending):
    with serve(("m", "--api-key", "letmein")) as server:
        result = probe_server(server.url + ending, OPTIONS, api_key="letmein\n")
    assert (result.model, [speed.concurrency for speed in result.speeds], result.quality) == ("m", [1, 2], None)
    assert sum(bool(check.passed) for check in result.checks) == 7


def test_a_second_run_finds_nothing_cached_even_without_cache_salt():
    with serve(cache_salt=False) as server:
        assert [probe_server(server.url, OPTIONS).speeds[0].cache_hit_rate for _ in range(2)] == [0, 0]


def test_tools_give_a_quality_and_fidelity_says_why_it_cannot():
    options = ProbeOptions((Workload("chat", concurrency=(1,)),), quick=True)
    with serve() as able, serve(tools=False) as unable:
        scored, unscored = probe_server(able.url, options), probe_server(unable.url, options)
    assert 0 < scored.quality < 100 and len(scored.items) == len(scored.suite.items)
    assert unscored.quality is None and "reference" in unscored.notes[0]


def test_a_server_that_refuses_tools_is_not_scored():
    options = ProbeOptions((Workload("chat", concurrency=(1,)),), quality="tools", quick=True)
    with serve(rejects=["tools"]) as server:
        result = probe_server(server.url, options)
    assert result.quality is None and all(item.score is None for item in result.items)
    assert "not scored: the server refuses tools" in result.notes[0]


def test_a_depth_that_does_not_fit_is_named_only_if_it_was_asked_for():
    workloads = (Workload("arena", concurrency=(1,)), Workload("chat", concurrency=(1,), depth=(900_000,)))
    with serve(context_tokens=4096) as server:
        arena, deep = probe_server(server.url, ProbeOptions(workloads, quality="none", quick=True)).speeds
    assert arena.depth == 0 and arena.decode_tps
    assert "does not fit" in deep.errors[0].text


def test_errors_in_a_later_cell_leave_the_first_standing():
    options = ProbeOptions((Workload("chat", concurrency=(1, 8)),), quick=True)
    with serve(out_of_memory_at_streams=2, decode_tps=400) as server:
        alone, crowded = sweep(HttpProbes(server.url, options), options, print)
    assert alone.decode_tps and "only gave errors at 8 streams" in crowded.errors[0].text


def test_a_missing_key_or_an_unclear_model_is_explained():
    with serve(("m", "--api-key", "letmein"), models=["other"]) as server:
        with pytest.raises(InputError, match="needs an API key"):
            probe_server(server.url, OPTIONS)
        with pytest.raises(InputError, match="--model: m, other"):
            probe_server(server.url, OPTIONS, api_key="letmein")
        probe_server(server.url, OPTIONS, api_key="letmein", model="other")
    assert {request["model"] for request in server.requests} == {"other"}


def test_a_server_that_is_gone_or_a_bad_address_is_explained():
    with serve() as server:
        pass
    with pytest.raises(AutotuneError, match="Nothing answers"):
        probe_server(server.url, OPTIONS)
    with pytest.raises(InputError, match="not a server's address"):
        probe_server("http://", OPTIONS)
