"""The chance of harm, against values worked out by hand."""

import numpy as np
import pytest

from autotune.models import priors
from autotune.models.causes import causes_of
from autotune.models.encoding import Encoding
from autotune.models.losses import Losses, likelihoods
from autotune.space import Knob

# One knob with two values, of which the first is sound, leaves one cause: the second value, at a weight of 1.
ENCODING = Encoding((Knob("keys", ("f16", "q4")),))
SOUND, OTHER = ENCODING.encode([{"keys": "f16"}]), ENCODING.encode([{"keys": "q4"}])
PRIOR = 1 - (1 - priors.UNEXPLAINED_HARM) / (1 + priors.HARM_ODDS)


def risk(scored, evidence, asked, encoding=ENCODING):
    """`evidence` is each score's likelihood if its settings are harmful. It is the rest of 1 if they are not."""
    causes = causes_of(encoding, (0,) * len(encoding.knobs))
    return Losses(causes, scored, np.array([[1 - np.array(evidence)], [evidence]]), None).risks(asked)


def test_with_nothing_scored_the_risk_is_the_prior():
    assert risk(OTHER[:0], [], np.vstack([SOUND, OTHER])) == pytest.approx([priors.UNEXPLAINED_HARM, PRIOR])


@pytest.mark.parametrize("evidence", [0.1, 0.5, 0.99])
def test_one_score_moves_its_own_settings_by_bayes_rule(evidence):
    posterior = PRIOR * evidence / (PRIOR * evidence + (1 - PRIOR) * (1 - evidence))

    assert risk(OTHER, [evidence], OTHER) == pytest.approx([posterior])


def test_harm_is_put_down_to_the_value_that_no_harmless_settings_has():
    encoding = Encoding(tuple(Knob(name, (0, 1)) for name in "abc"))

    def rows(*names):
        return encoding.encode({knob: int(knob in name) for knob in "abc"} for name in names)

    with_b, with_a = risk(rows("ab", "a", "bc"), [0.9999, 0.0001, 0.9999], rows("b", "ac"), encoding)
    assert with_b > 0.9 > 0.15 > with_a


def test_the_order_of_the_scores_changes_nothing():
    encoding = Encoding((Knob("keys", tuple("abcdefghijkl")), Knob("fused", (0, 1))))
    rows = encoding.encode({"keys": key, "fused": at % 2} for at, key in enumerate("bcdefghijkl"))
    evidence, order = np.linspace(0.05, 0.9, len(rows)), np.random.default_rng(0).permutation(len(rows))

    assert risk(rows[order], evidence[order], rows, encoding) == pytest.approx(risk(rows, evidence, rows, encoding))


def test_a_loss_is_evidence_of_harm_as_far_as_its_error_allows():
    harmless, harmful = likelihoods(np.array([0.0, 3.0, 30.0]), np.array([0.3, 2.0, 2.0]), limit=3.0).sum(axis=1)
    none, noisy, large = harmful / (harmless + harmful)

    assert none < 0.01 < 0.3 < noisy < 0.6 < 0.99 < large


def test_unrelated_settings_that_all_seem_to_lose_as_much_point_to_the_standards_own_error():
    encoding = Encoding((Knob("keys", tuple("abcdefg")), Knob("weights", tuple("abcdefg"))))
    rows = encoding.encode([*({"keys": v, "weights": "a"} for v in "bc"), *({"keys": "a", "weights": v} for v in "bc")])

    def first_risk(count):
        evidence = likelihoods(np.full(count, 4.0), np.full(count, 2.0), limit=3.0)
        return Losses(causes_of(encoding, (0, 0)), rows[:count], evidence, None).risks(rows[:1])[0]

    assert first_risk(4) < first_risk(1)
