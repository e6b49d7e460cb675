"""The `fidelity` suite: next-token probabilities at fixed places in fixed texts, against the reference's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from autotune.probes.client import CHAT, NO_THINKING, Client, user
from autotune.probes.suites.divergence import Top, mean_kl, rescored
from autotune.records import Check, Item, Suite

NAME = "fidelity"
_TOP = 20
_PLAIN, _CHAT = "completion", "chat"  # how the text was put; the two do not compare
_TEXTS = {
    "story": "When the ferry finally reached the island, Mara found that the key her uncle had posted did not fit "
    "any door of the house, so she walked down to the harbour and asked who else might remember him",
    "science": "Bread rises because yeast feeds on sugars in the dough and gives off gas, which is trapped by a "
    "stretchy web of proteins until the heat of the oven sets the whole structure in place",
    "code": "def merge(left, right): result = [] # both inputs are sorted, so we take the smaller head each time "
    "while left and right: result.append(left.pop(0) if left[0] < right[0] else right.pop(0)) return result + left",
    "advice": "Before you sign a lease, visit the flat at different hours, ask the neighbours about noise and damp, "
    "photograph every mark on the walls, and get any promise about repairs in writing from the owner",
    "history": "Canals made heavy goods cheap to move long before railways did, and many towns that had been small "
    "markets grew within one generation into centres of pottery, iron and cloth with banks of their own",
    "sums": "A tank holds 240 litres and drains at 15 litres a minute, while a hose adds 3 litres a minute, so the "
    "level falls by 12 litres each minute and the tank is empty after 20 minutes in all",
    "json": 'The service answered with {"order": 5812, "status": "delayed", "items": [{"name": "kettle", "count": 2}, '
    '{"name": "lamp", "count": 1}], "note": "driver will call before noon", "paid": true} and then closed the socket',
    "dialogue": '"You said the bridge would be open," he complained. "I said it might be," she answered, folding the '
    'map again, "and if you had filled the tank we could have gone round by the coast instead"',
    "shell": "To find what is filling the disk, run du -sh on each folder under /var, sort the output by size, and "
    "check whether an old log is still held open by a process that nobody has restarted",
    "french": "Le matin, les pêcheurs rentrent au port avant que le marché ouvre, et les cuisiniers viennent choisir "
    "eux-mêmes les poissons qu'ils serviront le soir dans les petits restaurants de la vieille ville",
    "contract": "Either party may end this agreement by giving thirty days of written notice, provided that all fees "
    "due up to that date have been paid and any borrowed equipment has been returned in good order",
    "nature": "Young salmon spend their first years in cold streams before they swim to the sea, and those that "
    "survive find their way home by smell, climbing weirs and waterfalls to the gravel where they hatched",
}
_QUICK_ITEMS = 4
_READING_ITEMS = ("story", "code", "advice")


def suite(*, quick: bool) -> Suite:
    return Suite(
        NAME,
        tuple(_TEXTS)[: _QUICK_ITEMS if quick else None],
        max_loss=1.0,
        geometric=True,
        blind_spot="Fidelity compares single next tokens after short texts, so it cannot see damage from speculation, "
        "cache hits or long contexts (only the checks look for that), nor whether the reference itself is good.",
    )


async def item(client: Client, name: str, reference: Item | None, *, quick: bool) -> Item:
    way, tops = await _read(client, name, 5 if quick else 12, reference.category if reference else None)
    if 2 * sum(map(bool, tops)) < len(tops):
        return Item(name, None, way, detail="the server gave no real logprobs")
    found = Item(name, 100.0, way, logprobs=tops)
    return rescored(found, reference) if reference else found


async def reading(client: Client, reference: Sequence[Top]) -> Check:
    """A small sample of the suite, as a hint of damage in trials that never get a suite."""
    tops = [top for name in _READING_ITEMS for top in (await _read(client, name, 4, None))[1]]
    distance = mean_kl(reference or tops, tops)
    detail = "no logprobs to compare" if distance is None else f"mean KL {distance:.4f} from the reference"
    return Check("divergence", None, detail, reading=distance, logprobs=tuple(tops) if any(tops) else ())


async def has_logprobs(client: Client) -> bool:
    return any((await _read(client, "story", 1, None))[1])


async def _read(client: Client, name: str, positions: int, way: str | None) -> tuple[str, tuple[Top, ...]]:
    """One one-token request for each position: those are never drafted, and `prompt_logprobs` cannot be trusted."""
    words = _TEXTS[name].split(" ")
    prefixes = [" ".join(words[: len(words) - 1 - 2 * back]) for back in reversed(range(positions))]
    first = await _top(client, prefixes[0], way or _PLAIN)
    if not first and not way:
        way, first = _CHAT, await _top(client, prefixes[0], _CHAT)
    way = way or _PLAIN
    return way, (first, *[await _top(client, prefix, way) for prefix in prefixes[1:]])


async def _top(client: Client, prefix: str, way: str) -> Top:
    if way == _PLAIN:
        page = await client.complete("/v1/completions", {"prompt": prefix, "max_tokens": 1, "logprobs": _TOP})
    else:
        messages = user(f"Reply with only the words that come next.\n\n{prefix}")
        fields = {"max_tokens": 1, "logprobs": True, "top_logprobs": _TOP, **NO_THINKING}
        page = await client.complete(CHAT, {"messages": messages, **fields})
    try:
        return _real(_listed(page["choices"][0]["logprobs"]))
    except (TypeError, LookupError, AttributeError, ValueError, OverflowError):  # absent, in one of many ways
        return {}


def _listed(logprobs: Any) -> list[tuple[str, float]]:
    if logprobs.get("content"):
        return [(entry["token"], float(entry["logprob"])) for entry in logprobs["content"][0]["top_logprobs"]]
    return [(token, float(value)) for token, value in logprobs["top_logprobs"][0].items()]


def _real(listed: list[tuple[str, float]]) -> Top:
    """Empty unless these can be a distribution. A lone 0.0 looks like certainty, but is a placeholder."""
    shares: dict[str, float] = {}
    for token, value in listed:
        shares[token] = shares.get(token, 0.0) + math.exp(value)  # tokens that are part of a character read alike
    kept = {token: round(math.log(share), 6) for token, share in shares.items() if share > 0}
    return kept if len(kept) >= 2 and sum(shares.values()) <= 1.02 else {}
