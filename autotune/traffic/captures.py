"""Reads what passed through the proxy, and writes it to the recording."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from autotune.client.reply import Reply
from autotune.secrets import is_secret_name
from autotune.traffic import sample, summary
from autotune.traffic.masking import MASK, without_credentials
from autotune.traffic.prompts import CHARS_PER_TOKEN
from autotune.traffic.protocols import RESPONSES, Json, Protocol, at_path
from autotune.traffic.proxy import Capture
from autotune.traffic.recording import Writer
from autotune.traffic.request_log import Exchange

_SHORTEST_KEY = 12  # placeholders such as "not-needed" are ordinary words, and masking them would mangle prompts
_KEPT_RESPONSES = 1000  # a client continues one of its latest
_LONGEST_MEAN_TOKEN = 6  # characters; chunks that are longer hold several tokens, as under speculation
_ONLY_COUNTING = ("/count_tokens", "/input_tokens", "/tokenize")  # agents ask these often, and they are no turns
_BAD_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, httpx.DecodingError)


class CaptureWriter:
    """Keeps one recording. Nothing that goes wrong here reaches the client; the owner is told instead."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self._path, self._tell = path, tell
        self._writer = Writer(path)
        self._histories: dict[str, list[Json]] = {}  # by the id of a stored response: its input and its output
        self._unread = self._unwritten = 0
        self._failing = False

    def take(self, capture: Capture) -> None:
        if capture.path.endswith(_ONLY_COUNTING):
            return
        self._follow_edits()
        try:
            exchange, output = self._exchange(capture)
            entry = self._writer.log.add(exchange)
        except _BAD_SHAPE:
            self._unread += 1
            return
        if output:
            self._histories[output["id"]] = [*entry.exchange.messages, *output["output"]]
            if len(self._histories) > _KEPT_RESPONSES:
                del self._histories[next(iter(self._histories))]
        try:
            self._writer.write(entry)
        except OSError as error:
            self._unwritten += 1
            if not self._failing:
                self._tell(
                    f"Warning: {self._path} cannot be written: {error.strerror}. Requests still pass, but are not "
                    "recorded. Free some space, and recording goes on by itself."
                )
            self._failing = True
        else:
            if self._failing:
                self._tell(f"{self._path} is being written again.")
            self._failing = False

    def _follow_edits(self) -> None:
        try:
            if self._writer.follow_edits():
                turns = summary.count(len(self._writer.log.entries), "turn")
                self._tell(f"Another program has changed {self._path}. It now holds {turns}, and recording goes on.")
        except (OSError, ValueError) as error:
            self._tell(f"Warning: {self._path} was changed, and turns are lost until it can be opened again: {error}")

    def sentences(self) -> list[str]:
        """Describe what the file holds so far, and say whether that is enough."""
        self._follow_edits()
        said = [*summary.describe(self._writer.log), sample.describe_sufficiency(self._writer.log.entries)]
        if self._unread:
            said.append(
                f"Passed on but not recorded, being of no known protocol: {summary.count(self._unread, 'request')}."
            )
        if self._unwritten:
            said.append(f"Lost, because the file could not be written: {summary.count(self._unwritten, 'request')}.")
        return said

    def close(self) -> None:
        self._writer.close()

    def _exchange(self, capture: Capture) -> tuple[Exchange, Json | None]:
        """Return the exchange, and the response if a later request may continue it by its id."""
        protocol = at_path(capture.path)
        if protocol is None:
            raise LookupError(capture.path)
        body = _decoded(capture.request, capture.request_headers)
        for key in _keys(capture.request_headers):
            body = body.replace(key.encode(), MASK.encode())
        fields, messages = protocol.split(json.loads(body))
        if fields.get("previous_response_id") in self._histories:
            messages = self._histories[fields.pop("previous_response_id")] + messages
        exchange = Exchange(
            protocol, without_credentials(fields), messages, capture.at, capture.seconds, capture.status
        )
        reply, last = _read_reply(protocol, capture)
        response = last.get("response", last) if protocol is RESPONSES and fields.get("store", True) else {}
        is_stored = "id" in response and "output" in response and "previous_response_id" not in fields
        is_whole = reply.finish is not None or not capture.is_cut
        return _counted(exchange, reply, is_whole=is_whole), response if is_stored else None


def _keys(headers: Mapping[str, str]) -> list[str]:
    """Return the client's credentials, which an agent may well have read from a file into its prompt."""
    values = [value for name, value in headers.items() if is_secret_name(name) or name.lower() == "authorization"]
    return [word for value in values for word in value.split() if len(word) >= _SHORTEST_KEY]


def _decoded(data: bytes, headers: Mapping[str, str]) -> bytes:
    """Return a body without its compression."""
    encoding = {name: value for name, value in headers.items() if name.lower() == "content-encoding"}
    return httpx.Response(200, headers=encoding, content=data).content


def _read_reply(protocol: Protocol, capture: Capture) -> tuple[Reply, Json]:
    """Return as much as can be read of a reply, which the client may have cut short, and its last event."""
    reply, read, last = Reply(started=0.0), protocol.reader(), {}
    with contextlib.suppress(*_BAD_SHAPE):
        for event in _events(_decoded(b"".join(capture.reply), capture.reply_headers)):
            reply.take(read(event) or {}, 0.0)
            last = dict(event)
    return reply, last


def _events(data: bytes) -> Iterator[Any]:
    if data.lstrip().startswith(b"{"):
        yield json.loads(data)
    else:
        yield from map(json.loads, re.findall(rb"(?m)^data: *(\{.*)", data))


def _counted(exchange: Exchange, reply: Reply, *, is_whole: bool) -> Exchange:
    """Add the token counts. A stream has them only if its client asked, so the reply's may be estimated."""
    uncached = reply.timings.get("prompt_n")  # llama.cpp tells unasked
    told = uncached + (reply.cached_tokens or 0) if isinstance(uncached, int) else None
    chunks_are_tokens = len(reply.text) <= _LONGEST_MEAN_TOKEN * len(reply.arrivals)
    estimate = len(reply.arrivals) if chunks_are_tokens else len(reply.text) // CHARS_PER_TOKEN
    return replace(
        exchange,
        prompt_tokens=reply.prompt_tokens or told,
        cached_tokens=reply.cached_tokens,
        reply_tokens=(reply.completion_tokens or estimate or None) if is_whole else None,
    )
