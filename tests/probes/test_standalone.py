import pytest

from autotune.errors import AutotuneError, InputError
from autotune.probes import probe_server
from autotune.records import ProbeOptions, Workload
from tests.support.scripted_server import serve

OPTIONS = ProbeOptions((Workload("long-context"),), quality="none", quick=True)


@pytest.mark.parametrize("ending", ["", "/v1", "/v1/"])
def test_a_server_is_probed_with_or_without_v1(ending):
    with serve(("m", "--api-key", "letmein")) as server:
        result = probe_server(server.url + ending, OPTIONS, api_key="letmein\n")
    assert (result.model, [speed.concurrency for speed in result.speeds], result.quality) == ("m", [1, 2], None)
    assert sum(bool(check.passed) for check in result.checks) == 5


def test_a_second_run_finds_nothing_cached_even_without_cache_salt():
    with serve(cache_salt=False) as server:
        assert [probe_server(server.url, OPTIONS).speeds[0].cache_hit_rate for _ in range(2)] == [0, 0]


def test_tools_give_a_quality_and_fidelity_says_why_it_cannot():
    options = ProbeOptions((Workload("chat", concurrency=(1,)),), quick=True)
    with serve() as able, serve(tools=False) as unable:
        scored, unscored = probe_server(able.url, options), probe_server(unable.url, options)
    assert 0 < scored.quality < 100 and len(scored.items) == len(scored.suite.items)
    assert unscored.quality is None and "reference" in unscored.notes[0]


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
