import pytest

from autotune.analysis.shortfalls import awaits_long_context, shortfall, side_effects
from autotune.records import Boot, Check, LongContext, ProbeOptions, Recall, Sample, Study, Trial, Workload
from autotune.space import Space

DAY = Workload("day", usual_concurrency=2, longest_prompt_tokens=40_000)
CHAT = Workload("chat")


def boot(context=102_400, pool=1_000_000, settings=None, resolved=None, **measured):
    said = Boot(1, context_tokens=context, kv_capacity_tokens=pool, resolved=resolved or {})
    return Trial(0, settings or {}, "search", boot=said, **measured)


def deep(decode_tps=(50, 50), ttft_ms=500, short_tps=50, **step):
    turns = tuple(Sample(str(at), rate, ttft_ms=ttft_ms) for at, rate in enumerate(decode_tps))
    return LongContext((Recall(20_000), Recall(40_000, **step)), turns, Sample("0", short_tps, ttft_ms=100), 251)


def kind(trial, baseline, workload=DAY):
    found = shortfall(Study("s", Space(()), {}, probes=ProbeOptions((workload,))), [trial], [baseline], [baseline])
    return found and found.kind


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"context": 27_000}, {}, "context"),
        ({"context": 90_000}, {}, "context"),
        ({"context": 102_000}, {}, None),
        ({"context": 39_900}, {"context": 40_100}, "context"),
        ({"context": None}, {}, None),
        ({"pool": 79_999}, {}, "kv_pool"),
        ({"pool": 80_000}, {}, None),
        ({"pool": 50_000}, {"pool": 70_000}, None),
        (
            {"checks": (Check("image", False, intact=False),)},
            {"checks": (Check("image", False, intact=True),)},
            "requests",
        ),
        ({"checks": (Check("image", False, intact=False),)}, {"checks": (Check("image", None, intact=False),)}, None),
    ],
)
def test_a_shorter_context_a_pool_that_no_longer_fits_and_a_lost_feature_are_shortfalls(ours, theirs, expected):
    assert kind(boot(**ours), boot(**theirs)) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "is_worse"),
    [
        (deep(broken=True), deep(), True),
        (deep(broken=True), deep(broken=True), False),
        (deep(missed=2), deep(), True),
        (deep(missed=1), deep(), False),
        (deep(missed=3), deep(missed=2), False),
        (deep((40, 40), short_tps=80), deep(), True),
        (deep(ttft_ms=2000), deep(), True),
        (deep((40, 50)), deep(), False),
        (deep((40, 40), short_tps=40), deep(), False),
    ],
)
def test_long_context_counts_only_what_the_baseline_does_better_because_of_the_length(ours, theirs, is_worse):
    assert kind(boot(long_context=ours), boot(long_context=theirs)) == ("long_context" if is_worse else None)


def test_a_lost_prefix_cache_is_a_side_effect_and_is_a_shortfall_on_a_recording():
    baseline = boot(resolved={"prefix_caching": True, "dtype": "a"}, settings={"dtype": "a"}, long_context=deep())
    resolved = {"prefix_caching": False, "dtype": "b"}
    uncached = boot(resolved=resolved, settings={"dtype": "b"}, long_context=deep(ttft_ms=30_000))
    assert side_effects(Study("s", Space(()), {}), uncached, baseline) == {"prefix_caching": (True, False)}
    assert (kind(uncached, baseline), kind(uncached, baseline, CHAT)) == ("long_context", None)


def test_settings_await_the_test_until_they_have_gone_as_far_as_the_baseline():
    baseline, halfway = [boot(long_context=deep())], [boot(long_context=LongContext((Recall(20_000),)))]
    assert awaits_long_context([boot()], baseline) and awaits_long_context(halfway, baseline)
    assert not awaits_long_context(baseline, baseline) and not awaits_long_context([boot()], [boot()])
