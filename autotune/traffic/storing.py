"""From a file's traffic to the workload that a study stores: a sample, with the requests that fill the cache for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.client import text
from autotune.records import Conversation, Turn, Workload
from autotune.traffic import prompts, summary
from autotune.traffic.images import Storable
from autotune.traffic.protocols import CHAT
from autotune.traffic.protocols.base import blocks
from autotune.traffic.recording import common_length
from autotune.traffic.replay import MOST_REPLY_TOKENS
from autotune.traffic.request_log import Entry, Exchange, RequestLog
from autotune.traffic.sample import Halves, Window, draw

# A turn whose cache hits would be further than this from the recorded ones is put right.
_TOLERATED_SHARE, _TOLERATED_CHARS = 0.02, 32
_PROBE_SETS = ("model", "stream", "stream_options")
# These would ask for several replies at once, or have the server go on with a request or call others for it.
# Each has the value with which it asks for nothing.
_NOT_REPLAYED = {"n": 1, "best_of": 1, "background": False, "mcp_servers": []}
_UNSENT = {*_PROBE_SETS, *_NOT_REPLAYED}


def workload_of(name: str, log: RequestLog, *, most_streams: int) -> Workload:
    sample = draw(log.entries)
    windows = [*sample.search, *sample.confirmation]
    removed: set[str] = set()
    server, storable, conversations = prompts.Cache(), Storable(), []
    for number, window in enumerate(windows):
        requests = [(_replayable(exchange, removed), timed) for exchange, timed in _primed(window)]
        if any(_is_far(server.held_chars(turn.parts) - turn.cacheable_chars, turn) for turn in window):
            # Windows run out of their order in time, so an earlier one may have left this one's text in the cache.
            requests = [(_labelled(exchange, number), timed) for exchange, timed in requests]
        else:
            for turn in window:
                server.add(turn.parts)
        conversations.append(_stored(f"conversation-{window[0].conversation}", requests, storable))
    streams = summary.usual_concurrency(log.entries)
    about = [*summary.describe(log), _describe(sample), *_caveats(log, windows, removed)]
    if streams and streams > most_streams:
        about.append(f"The replay has {most_streams} streams, the most that can be measured.")
    return Workload(
        name,
        prompts=tuple(conversations),
        about=tuple(about),
        usual_concurrency=streams and min(streams, most_streams),
        images=storable.images,
        has_images=prompts.has_image(list(log.pieces.by_key.values())),
        longest_prompt_tokens=max(entry.tokens for entry in log.entries),
    )


def _is_far(chars: int, turn: Entry) -> bool:
    return chars > max(_TOLERATED_CHARS, _TOLERATED_SHARE * turn.chars)


def _primed(window: Window) -> list[tuple[Exchange, bool]]:
    """Return a window's requests, and whether each is timed. Those that are not give a turn the cache that it had."""
    cache, requests = prompts.Cache(), []
    for turn in window:
        if _is_far(turn.cacheable_chars - cache.held_chars(turn.parts), turn) and (primer := _primer(turn)):
            requests.append((primer, False))
        requests.append((turn.exchange, True))
        cache.add(turn.parts)
    return requests


def _primer(turn: Entry) -> Exchange | None:
    """Return the turn with only its cacheable text. The messages after that keep their shape, which templates go by."""
    exchange, left = turn.exchange, turn.cacheable_chars

    def shortened(words: str) -> str:
        nonlocal left
        kept, left = words[: max(0, left)], left - len(words)
        return kept or "."

    ahead = [key for key in prompts.preamble(exchange.protocol) if key in exchange.fields]
    pieces = [*(exchange.fields[key] for key in ahead), *exchange.messages]
    kept_pieces, last_side = [], ""
    for piece, part in zip(pieces, turn.parts, strict=True):
        if part.chars <= left:
            kept_pieces.append(piece)
            left -= part.chars
        elif part.side == "tools":
            return None  # a part of them cannot be sent
        elif part.side == "model" and last_side == "user":
            break
        else:
            kept_pieces.append(prompts.reworded(piece, shortened))
            left, last_side = 0, part.side
    fields = exchange.fields | dict(zip(ahead, kept_pieces, strict=False))
    return replace(exchange, fields=fields, messages=kept_pieces[len(ahead) :], reply_tokens=None)


def _labelled(exchange: Exchange, number: int) -> Exchange:
    label = f"[{text.label(f'window{number}')}] "
    fields, messages = prompts.opened_with(label, exchange.protocol, exchange.fields, exchange.messages)
    return replace(exchange, fields=fields, messages=messages)


def _replayable(exchange: Exchange, removed: set[str]) -> Exchange:
    fields = {key: value for key, value in exchange.fields.items() if key not in _UNSENT}
    removed.update(key for key, harmless in _NOT_REPLAYED.items() if exchange.fields.get(key, harmless) != harmless)
    if any("server_url" in tool for tool in blocks(fields.get("tools"))):
        removed.add("tools on MCP servers")
        if local := [tool for tool in blocks(fields.pop("tools")) if "server_url" not in tool]:
            fields["tools"] = local
    return replace(exchange, fields=fields)


def _stored(name: str, requests: Sequence[tuple[Exchange, bool]], storable: Storable) -> Conversation:
    protocol = requests[0][0].protocol
    turns, before = [], Exchange(protocol, {}, [])
    for exchange, timed in requests:
        changed = {key: value for key, value in exchange.fields.items() if before.fields.get(key) != value}
        gone = dict.fromkeys(key for key in before.fields if key not in exchange.fields)
        keep = common_length(exchange.messages, before.messages)
        added = tuple(map(storable, exchange.messages[keep:]))
        turns.append(Turn(storable(changed) | gone, keep, added, exchange.reply_tokens, timed, exchange.origin))
        before = exchange
    return Conversation((), name=name, protocol=protocol.name, turns=tuple(turns))


def _describe(sample: Halves) -> str:
    search, kept = ([turn for window in half for turn in window] for half in (sample.search, sample.confirmation))
    if not kept:
        return f"The search replays up to {summary.count(len(search), 'turn')}. {summary.NONE_KEPT_BACK}"
    source = "the same conversations, for lack of others" if sample.shares_conversations else "other conversations"
    return (
        f"The search replays up to {summary.count(len(search), 'turn')}, of which a cache could serve "
        f"{summary.cacheable_share(search):.0%}. Confirmation gets {len(kept):,} more, from {source}."
    )


def _caveats(log: RequestLog, windows: Sequence[Window], removed: set[str]) -> list[str]:
    exchanges = [turn.exchange for window in windows for turn in window]
    caveats = []
    if long := sum((exchange.reply_tokens or 0) > MOST_REPLY_TOKENS[0] for exchange in exchanges):
        caveats.append(f"Replies are cut at {MOST_REPLY_TOKENS[0]:,} tokens; {long:,} in the sample had more.")
    if removed:
        caveats.append(f"Not replayed: {', '.join(sorted(removed))}.")
    if lost := ", ".join(sorted(log.unconverted - _UNSENT)):
        caveats.append(f"A server that speaks only {CHAT.title} is not sent: {lost}.")
    return caveats
