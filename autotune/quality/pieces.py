"""The texts on which token probabilities are read: short pieces, the same in every trial of a study. Pure."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.client import text

# About 400 tokens. An engine holds a row of the whole vocabulary for each, which a long prompt could not afford.
PIECE_BYTES = 1600
_OPENINGS = {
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


def pieces(contexts: Sequence[Sequence[Mapping[str, Any]]], size_bytes: int) -> Iterator[str]:
    """Yield pieces of the user's own conversations for as long as they last, and then shipped text without end."""
    own = itertools.zip_longest(*(_from_the_end(_transcript(messages), size_bytes) for messages in contexts))
    yield from dict.fromkeys(filter(None, itertools.chain.from_iterable(own)))
    for number in itertools.count():
        yield _shipped(number, size_bytes).encode()[:size_bytes].decode(errors="ignore")


def _from_the_end(transcript: str, size_bytes: int) -> Iterator[str]:
    """Yield the latest turns first, since conversations often share their beginning. A short rest is left out."""
    data = transcript.encode(errors="replace")
    for end in range(len(data), size_bytes // 8, -size_bytes):
        yield data[max(0, end - size_bytes) : end].decode(errors="ignore")


def _transcript(messages: Sequence[Mapping[str, Any]]) -> str:
    lines = []
    for message in messages:
        content = message.get("content") or ""
        said = [content] if isinstance(content, str) else [part.get("text") or "" for part in content]
        said += [json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        lines.append(f"{message['role']}: {' '.join(said)}")
    return "\n\n".join(lines)


def _shipped(number: int, chars: int) -> str:
    seed, openings = f"piece-{number}", list(_OPENINGS.values())
    opening = f"{openings[number]}.\n\n" if number < len(openings) else ""
    kinds = (_report, _edit, _tool_use)
    lap, kind = divmod(number, len(kinds))
    return opening + kinds[kind](seed, chars, lap % len(text.OFFICES))


def _report(seed: str, chars: int, office: int) -> str:
    return text.prose(seed, chars + chars // 4, office)


def _edit(seed: str, chars: int, office: int) -> str:
    """Write a code edit whose second half copies the first, so that it depends on the KV cache."""
    source = text.code(seed, chars * 2 // 5, varied=True)
    answer = f"```python\n{source.replace('items', 'rows')}\n```"
    return "\n\n".join([text.edit_request(source), answer, text.prose(seed, chars, office)])


def _tool_use(seed: str, chars: int, office: int) -> str:
    lines = []
    for step in range(chars // 200 + 1):
        key = text.label(f"{seed}/{step}")
        lines.append(json.dumps({"name": "read_note", "arguments": {"id": key}}))
        lines.append(json.dumps({"id": key, "text": text.prose(key, 200, office)}))
    return "\n".join(lines)
