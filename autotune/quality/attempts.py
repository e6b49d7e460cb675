"""One reply to a check, and the result of a check from its replies. Pure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.client.reply import Reply
from autotune.records import Check
from autotune.speed.judging import NATURAL, flaw_of

_KEPT_CHARS = 2000

Judge = Callable[[Reply], str | None]  # says what is wrong with a reply


@dataclass(frozen=True)
class Attempt:
    """One reply to a check."""

    reply: Reply
    wrong: str | None  # how it fails to do what was asked
    flaw: str | None  # how it is broken, whatever was asked

    @classmethod
    def of(cls, reply: Reply, messages: Sequence[Mapping[str, Any]], judge: Judge) -> Attempt:
        flaw = None if reply.calls else flaw_of(reply, {"messages": messages})  # a tool call is left to `judge`
        wrong = reply.fault or judge(reply)
        return cls(reply, f"replies {flaw}" if wrong and flaw else wrong, flaw)

    @property
    def undecided(self) -> bool:
        """Whether the token limit cut its thinking, so that it had no chance to answer."""
        return bool(self.wrong) and self.reply.cut_while_thinking and not self.flaw

    @property
    def damage(self) -> str | None:
        """The error or the flaw, if it is one that a sound model never gives."""
        if self.reply.failed:
            return self.reply.fault
        return f"replies {self.flaw}" if self.flaw and self.flaw not in NATURAL else None


def result(name: str, attempts: Sequence[Attempt], detail: str = "") -> Check:
    """Return a check that fails if every attempt is wrong, and is shaky if some are."""
    damaged = {bool(attempt.damage) for attempt in attempts}
    intact = None if len(damaged) > 1 else damaged == {False}
    detail = str(attempts[0].damage) if intact is False else detail
    if not all(attempt.wrong for attempt in attempts):
        return Check(name, True, detail, shaky=any(attempt.wrong for attempt in attempts), intact=intact)
    if any(attempt.undecided for attempt in attempts):
        return Check(name, None, "the model was still thinking at the token limit", intact=intact)
    return failure(name, attempts[0], intact=intact)


def failure(name: str, attempt: Attempt, opening: str = "", *, intact: bool | None = None) -> Check:
    return Check(name, False, f"{opening}{attempt.wrong}", reply=attempt.reply.text[-_KEPT_CHARS:], intact=intact)
