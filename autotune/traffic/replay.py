"""The requests of a stored sample, made whole again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autotune.cells import FEWEST_TO_SPLIT
from autotune.records import Conversation, Turn, Workload
from autotune.traffic.images import restored
from autotune.traffic.protocols import PROTOCOLS, Json, Protocol

# In full, quick, and quick on a small context. The first is 25 s at the 40 tokens/s of a Spark's larger models.
MOST_REPLY_TOKENS = (1024, 256, 64)
# Other settings write another reply, which gets this much more room than the recorded one took, to end its call in.
_ROOM, _ROOM_TOKENS = 1.25, 16


@dataclass(frozen=True)
class Recorded:
    """One request of a sample, in its own protocol."""

    protocol: Protocol
    fields: Json  # without the limit on the reply
    messages: list[Json]
    own_limit: int | None
    turn: Turn

    def limit(self, most: int) -> int:
        """Return the client's own limit on the reply if there is time for it, or else about the recorded length."""
        if self.own_limit and self.own_limit <= most:
            return self.own_limit
        recorded = self.turn.reply_tokens
        return min(most, int(recorded * _ROOM) + _ROOM_TOKENS) if recorded else most


def requests(conversation: Conversation, images: Mapping[str, str]) -> Iterator[Recorded]:
    """Yield each request whole. An image that is not in `images` stays a reference."""
    protocol = PROTOCOLS[conversation.protocol]
    fields: Json = {}
    messages: list[Json] = []
    for turn in conversation.turns:
        fields = {key: value for key, value in {**fields, **turn.fields}.items() if value is not None}
        messages = [*messages[: turn.keep], *restored(turn.messages, images)]
        limits = [fields[key] for key in protocol.limit_keys if isinstance(fields.get(key), int) and fields[key] > 0]
        yield Recorded(protocol, protocol.without_limit(fields), messages, min(limits, default=None), turn)


def contexts(workload: Workload) -> list[Json]:
    """Return the last request of each conversation that the search sees, as a chat's `messages` and `tools`."""
    found: list[Json] = []
    count = len(workload.prompts)
    for conversation in workload.prompts[: count if count < FEWEST_TO_SPLIT else count // 2]:
        body: Json = {"messages": list(conversation.messages)}
        if conversation.turns:
            *_, last = requests(conversation, {})
            body = last.protocol.to_chat(last.fields, last.messages, set())
        found.append({key: body[key] for key in ("messages", "tools") if key in body})
    return found
