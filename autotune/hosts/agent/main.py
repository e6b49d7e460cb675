"""Answers calls, one JSON line each, until the caller is gone."""

from __future__ import annotations

import json
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress


def answer(silence_s: float | None) -> None:
    """Answer calls until the caller is gone.

    A dead link may never close its end, so `silence_s` without a word counts as the caller's leaving.
    """
    _send({"id": 0, "result": None})
    for line in _lines(silence_s):
        try:
            call = json.loads(line)
        except ValueError:
            continue  # an empty line, or a call that Ctrl-C cut short
        try:
            function = getattr(sys.modules[call["module"]], call["function"])
            _send({"id": call["id"], "result": function(*call["args"], **call["kwargs"])})
        except Exception as error:  # noqa: BLE001 - the caller raises it, and the lock must outlive it
            _send({"id": call["id"], "error": f"{type(error).__name__}: {error}"})


def _lines(silence_s: float | None) -> Iterator[bytes]:
    pending = b""
    while select.select([0], [], [], silence_s)[0] and (data := os.read(0, 1 << 16)):
        *lines, pending = (pending + data).split(b"\n")
        yield from lines


def _send(reply: dict[str, object]) -> None:
    with suppress(BrokenPipeError):
        sys.stdout.write(f"\n{json.dumps(reply)}\n")
        sys.stdout.flush()
