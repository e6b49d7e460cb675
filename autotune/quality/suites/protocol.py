"""What a suite is given, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from autotune.client.endpoint import Endpoint
from autotune.quality.token_probabilities import TokenProbabilities
from autotune.records import Item, ProbeOptions, Suite

# They change every later token's numerics, and neither the task nor the language in which it is answered.
_GREETINGS = ("Hi. ", "Hello! ", "OK. ", "Hey. ", "Hi! ", "Okay. ", "Hello. ")


@dataclass(frozen=True)
class Subject:
    """The boot that a suite scores."""

    target: Endpoint
    options: ProbeOptions
    engine: str
    probabilities: TokenProbabilities
    reference: Mapping[str, Item]  # the reference's results by name; empty on the reference itself
    alone: bool = True  # False while other items run at the same time


class SuiteModule(Protocol):
    """A module of this package with these two functions is a suite."""

    async def suite(self, subject: Subject) -> Suite:
        """Return the items that every trial of the study will get, under the module's name."""

    async def item(self, subject: Subject, name: str, variant: int) -> tuple[Item, str]:
        """Return one item's result, and a transcript or "". A variant above 0 rewords the same task.

        Raises TooLong if the server ran out of context while the item was not alone. It is then run again, alone.
        """


def reworded(question: str, variant: int) -> str:
    """Return `question` as that variant asks it in every trial. No two variants are the same."""
    if not variant:
        return question
    breaks, at = divmod(variant - 1, len(_GREETINGS))
    return _GREETINGS[at] + "\n" * breaks + question
