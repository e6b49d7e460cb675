"""The `fidelity` suite: token probabilities over fixed pieces of text, against the reference's."""

from __future__ import annotations

from autotune.quality import logprobs
from autotune.quality.pieces import OPENINGS
from autotune.quality.suites.divergence import ONE_TOKEN_METHODS, WHOLE_TEXT_METHODS, pack, rescored
from autotune.quality.suites.protocol import Subject
from autotune.records import Item, Suite

NAME = "fidelity"
_PIECE = "piece-"
_WHOLE_PIECES = 24  # nearly the 10,000 positions that every boot reads anyway
_ONE_TOKEN_PIECES, _QUICK_PIECES = 12, 4
_NOTHING_REAL = "the server gave no real logprobs"


async def suite(subject: Subject) -> Suite:
    await subject.target.connect()
    whole = not set(WHOLE_TEXT_METHODS).isdisjoint(await subject.reader.methods())
    count = _QUICK_PIECES if subject.options.quick else _WHOLE_PIECES if whole else _ONE_TOKEN_PIECES
    names = tuple(OPENINGS)[:count] if subject.first_release else tuple(f"{_PIECE}{n}" for n in range(count))
    return Suite(
        NAME,
        names,
        max_loss=1.0,
        geometric=True,
        blind_spot="Fidelity compares token probabilities over short texts, so it cannot see damage from speculation, "
        "cache hits or long contexts (only the checks look for that), nor whether the model itself is good.",
    )


async def item(subject: Subject, name: str, variant: int) -> tuple[Item, str]:
    """No reply is written, so there is no luck for a variant to vary."""
    reference = subject.reference.get(name)
    found = await (_opening(subject, name, reference) if name in OPENINGS else _piece(subject, name))
    return rescored(found, reference) if reference else found, ""


async def _piece(subject: Subject, name: str) -> Item:
    reading = await subject.reader.piece(int(name.removeprefix(_PIECE)))
    if not reading.pieces:
        return Item(name, None, detail=_NOTHING_REAL)
    method, _ = next(iter(reading.pieces))
    return Item(name, 100.0, method, packed=pack(reading))


async def _opening(subject: Subject, name: str, reference: Item | None) -> Item:
    """An item of the first release: every other one of a sentence's last words."""
    words = OPENINGS[name].split(" ")
    places = 5 if subject.options.quick else 12
    prefixes = [" ".join(words[: len(words) - 1 - 2 * back]) for back in reversed(range(places))]
    for method in [reference.category] if reference and reference.category else ONE_TOKEN_METHODS:
        tops = await logprobs.next_tokens(subject.target.client, prefixes, method)
        if 2 * sum(map(bool, tops)) >= places:
            return Item(name, 100.0, method, logprobs=tuple(tops))
    return Item(name, None, detail=_NOTHING_REAL)
