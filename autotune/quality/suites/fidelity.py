"""The `fidelity` suite: token probabilities over fixed pieces of text, against the reference's."""

from __future__ import annotations

from autotune.quality.suites.divergence import WHOLE_TEXT_METHODS, pack, rescored
from autotune.quality.suites.protocol import Subject
from autotune.records import Item, Suite

NAME = "fidelity"
_PIECE = "piece-"
_WHOLE_PIECES = 24  # nearly the 10,000 positions that every boot reads anyway
_ONE_TOKEN_PIECES, _QUICK_PIECES = 12, 4


async def suite(subject: Subject) -> Suite:
    await subject.target.connect()
    whole = not set(WHOLE_TEXT_METHODS).isdisjoint(await subject.probabilities.methods())
    count = _QUICK_PIECES if subject.options.quick else _WHOLE_PIECES if whole else _ONE_TOKEN_PIECES
    return Suite(
        NAME,
        tuple(f"{_PIECE}{number}" for number in range(count)),
        max_loss=1.0,
        geometric=True,
        blind_spot="Fidelity compares token probabilities over short texts, so it cannot see damage from speculation, "
        "cache hits or long contexts (only the checks look for that), nor whether the model itself is good.",
    )


async def item(subject: Subject, name: str, variant: int) -> tuple[Item, str]:
    """Score one piece. Nothing is sampled, so every variant is the same."""
    reading = await subject.probabilities.piece(int(name.removeprefix(_PIECE)))
    if not reading.pieces:
        return Item(name, None, detail="the server gave no real logprobs"), ""
    method, _ = next(iter(reading.pieces))
    found, reference = Item(name, 100.0, method, packed=pack(reading)), subject.reference.get(name)
    return rescored(found, reference) if reference else found, ""
