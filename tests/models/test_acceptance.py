"""Tokens per step, against values worked out by hand."""

import numpy as np
import pytest

from autotune.models.acceptance import Acceptance, Drafts
from autotune.models.encoding import Encoding
from autotune.space import METHOD, TOKENS, Knob

ENCODING = Encoding((Knob(METHOD, ("none", "mtp", "eagle")), Knob(TOKENS, (1, 2, 3, 4), (METHOD, "mtp"))))


def mtp(count):
    return {METHOD: "mtp", TOKENS: count}


def drafts(settings, tokens_per_step, positions=(), conversations=8):
    tokens = np.full(conversations, 200.0)
    return Drafts(settings, np.arange(conversations), tokens, tokens / tokens_per_step, positions)


def tokens_per_step(model, *settings):
    return np.exp(model.mean(ENCODING.encode(settings)))


def test_positions_give_the_yield_of_shorter_drafts_and_continue_at_their_rate_for_longer_ones():
    model = Acceptance(ENCODING, [drafts(mtp(3), 1 + 0.8 + 0.4 + 0.2, (0.8, 0.4, 0.2))])

    assert tokens_per_step(model, *map(mtp, (1, 2, 3, 4))) == pytest.approx([1.8, 2.2, 2.4, 2.5])


def test_without_positions_the_curve_is_the_geometric_one_with_the_same_yield():
    model = Acceptance(ENCODING, [drafts(mtp(2), 1 + 0.9 + 0.81)])

    assert tokens_per_step(model, mtp(1), mtp(3)) == pytest.approx([1.9, 1 + 0.9 + 0.81 + 0.729], rel=1e-3)


def test_settings_that_do_not_speculate_write_one_token_a_step():
    assert tokens_per_step(Acceptance(ENCODING, [drafts(mtp(2), 2.0)]), {METHOD: "none"}) == pytest.approx([1.0])


def test_the_error_falls_with_more_conversations_and_stays_large_for_an_untried_method():
    def errors(conversations):
        model = Acceptance(ENCODING, [drafts(mtp(2), 2.0, (0.6, 0.4), conversations)])
        return model.against(ENCODING.encode([mtp(2), {METHOD: "eagle"}]), ENCODING.encode([{METHOD: "none"}])[0])[1]

    (few, untried), (many, still_untried) = errors(2), errors(32)
    assert many < few / 4
    assert still_untried == pytest.approx(untried) and untried > 0.25


def test_a_long_reply_weighs_as_much_as_its_steps():
    mixed = Drafts(mtp(3), np.arange(2), np.array([100.0, 900.0]), np.array([100.0, 300.0]), ())

    assert tokens_per_step(Acceptance(ENCODING, [mixed]), mtp(3)) == pytest.approx([1000 / 400])
