import random

import pytest

from autotune.analysis.flaws import corruption
from autotune.records import Ending, Speed, Trial

SERVED = {"result": "served", "status": 200, "finish": "stop", "completion_tokens": 200, "answered": True}
REFUSED, TOO_LONG = {"result": "refused", "status": 400}, {"result": "too_long", "status": 400}
FAILED, CUT_OFF = {"result": "failed", "status": 500}, {"result": "failed", "status": 200}
UNANSWERED = {**SERVED, "answered": False}
SHORT, ENDLESS = {**SERVED, "completion_tokens": 9}, {**SERVED, "finish": "length", "completion_tokens": 1024}


def boot(fate=SERVED, of=(), requests=range(12), streams=1):
    """A trial in which the requests `of` meet `fate`, and the others are served."""
    endings = tuple(Ending(f"day-{n}", **(fate if n in of else SERVED)) for n in requests)
    return Trial(0, {}, "search", speeds=(Speed("day", streams, 0, (), endings=endings),))


def cause(trials, reference, baseline=()):
    failure = corruption(trials, reference, baseline)
    return failure and failure.cause


@pytest.mark.parametrize(
    ("fate", "count", "words"),
    [
        (REFUSED, 1, "refuses requests"),
        (TOO_LONG, 1, "refuses as too long"),
        (FAILED, 2, "gives errors"),
        (CUT_OFF, 2, "gives errors"),
        (UNANSWERED, 3, "with no answer"),
        (SHORT, 9, "far sooner"),
        (ENDLESS, 9, "far longer"),
    ],
)
def test_each_way_of_serving_less_counts_from_its_own_threshold_and_only_if_the_baseline_is_spared(fate, count, words):
    sound, faulty = [boot()], [boot(fate, range(count))]
    assert words in cause(faulty, sound, sound)
    assert cause([boot(fate, range(count - 1))], sound, sound) is None
    assert cause(faulty, faulty, faulty) is None


def test_one_request_that_fails_on_two_boots_is_no_chance():
    assert "gives errors" in cause([boot(FAILED, [3]), boot(FAILED, [3])], [boot()])


def test_a_request_that_fails_everywhere_hides_no_other():
    standard = [boot(FAILED, [0])]
    assert "gives errors" in cause([boot(FAILED, [0, 1, 2])], standard, standard)


def test_requests_that_the_baseline_never_had_or_that_overflow_a_shared_context_count_against_nobody():
    assert cause([boot(FAILED, range(12, 16), range(16))], [boot()], [boot()]) is None
    assert cause([boot({**TOO_LONG, "status": 500}, range(4), streams=8)], [boot()], [boot()]) is None


def test_what_the_baseline_serves_is_required_even_if_plain_settings_refuse_it():
    plain = [boot(TOO_LONG, range(4))]
    assert "that your recipe serves" in cause([boot(TOO_LONG, range(4))], plain, [boot()])


def test_nobody_needs_a_longer_context_than_the_baseline_has():
    short = [boot(TOO_LONG, range(4))]
    assert cause(short, [boot()], short) is None and cause(short, [boot()]) is None


def test_a_repair_is_not_blamed_for_stopping_sooner_than_a_baseline_that_never_stops():
    baseline = [boot(ENDLESS, range(30), range(30))]
    assert cause([boot(requests=range(30))], [boot()], baseline) is None


def test_the_chance_of_sampling_is_seldom_taken_for_damage():
    chance = random.Random(0)

    def sampled():
        endings = []
        for number in range(24):
            tokens = min(1024, round(chance.lognormvariate(5, 0.8)))
            finish = "length" if tokens == 1024 else "stop"
            endings.append(Ending(f"day-{number}", "served", 200, finish, tokens, answered=chance.random() > 0.02))
        return [Trial(0, {}, "search", speeds=(Speed("day", 1, 0, (), endings=tuple(endings)),))]

    assert sum(bool(corruption(sampled(), sampled())) for _ in range(300)) <= 2
