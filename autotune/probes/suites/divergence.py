"""How far one trial's token probabilities lie from another's. Pure, and cheap to import."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from autotune.records import Item

Top = Mapping[str, float]  # log probability of the likeliest tokens; empty where the server gave none that are real

_LEAST_MASS = 1e-6


def kl(reference: Top, other: Top) -> float:
    """KL(reference || other) in nats, over the reference's tokens and one bucket for the rest.

    A token that `other` does not list gets the most that it could have there, so this errs low.
    """
    p = {token: math.exp(value) for token, value in reference.items()}
    q = {token: math.exp(value) for token, value in other.items()}
    unlisted = {token: min(share, min(q.values())) for token, share in p.items() if token not in q}
    scale = min(1.0, max(1 - sum(q.values()), _LEAST_MASS) / max(sum(unlisted.values()), _LEAST_MASS))
    pairs = [(share, q[token] if token in q else unlisted[token] * scale) for token, share in p.items()]
    pairs.append((max(1 - sum(p.values()), _LEAST_MASS), max(1 - sum(b for _, b in pairs), _LEAST_MASS)))
    return max(0.0, sum(a * math.log(a / max(b, 1e-12)) for a, b in pairs if a > 0))


def mean_kl(reference: Sequence[Top], other: Sequence[Top]) -> float | None:
    """Over the positions that both have; None if those are under half."""
    values = [kl(ours, theirs) for ours, theirs in zip(reference, other, strict=False) if ours and theirs]
    return sum(values) / len(values) if values and 2 * len(values) >= max(len(reference), len(other)) else None


def rescored(item: Item, reference: Item) -> Item:
    """`item` with the score 100 x exp(-mean KL). An item without logprobs is returned as it is."""
    if not item.logprobs:
        return item
    distance = mean_kl(reference.logprobs, item.logprobs) if item.category == reference.category else None
    if distance is None:
        return replace(item, score=None, detail="the reference has no logprobs that compare with these")
    return replace(item, score=100 * math.exp(-distance), detail=f"mean KL {distance:.4f}")
