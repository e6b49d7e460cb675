"""Compares how two sets of trials dealt with the same requests: their errors, their endings and their lengths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from autotune.analysis import criteria
from autotune.records import Ending, Failure, Speed, Trial

_LENGTH_FACTOR = 4  # two sampled replies to one request often differ by less than this
_ByRequest = dict[tuple[object, ...], list[Ending]]


@dataclass(frozen=True)
class Rule:
    """One way in which a request can fare worse than it does with other settings."""

    cause: str
    is_worse: Callable[[Ending, Ending], bool]  # than the second
    # If the other side never does it, this many times is more than chance, provided that they make up `share`.
    enough: float = math.inf
    share: float = 0.0


def _served(ending: Ending) -> bool:
    return ending.result == "served"


def _is_refusal(ending: Ending) -> bool:
    return 400 <= (ending.status or 0) < 500


def _is_unanswered(ending: Ending) -> bool:
    return _served(ending) and ending.finish != "length" and not ending.answered


def _ends_far_sooner(ending: Ending, other: Ending) -> bool:
    if not (_served(ending) and _served(other) and ending.completion_tokens and other.completion_tokens):
        return False
    return ending.finish != "length" and _LENGTH_FACTOR * ending.completion_tokens <= other.completion_tokens


# A refusal is the same every time, so one is enough. Any other error may be chance. A context that overflows with a
# 5xx is one that the streams share, and depends on the load.
TOO_LONG = Rule(
    "refuses as too long prompts that {} serves",
    lambda ours, theirs: ours.result == "too_long" and _is_refusal(ours) and _served(theirs),
    enough=1,
)
ERRORS = (
    Rule("refuses requests that {} serves", lambda ours, theirs: ours.result == "refused" and _served(theirs), 1),
    Rule(
        "gives errors on requests that {} serves",
        lambda ours, theirs: ours.result == "failed" and _served(theirs),
        enough=2,
    ),
)
REPLIES = (
    Rule(
        "ends replies with no answer, where {} does not",
        lambda ours, theirs: _is_unanswered(ours) and _served(theirs) and not _is_unanswered(theirs),
        enough=3,
        share=0.15,  # a sound model that samples does this in a few replies of a hundred
    ),
)
LENGTHS = (
    Rule("ends its replies far sooner than {}", _ends_far_sooner),
    Rule("writes far longer replies than {}", lambda ours, theirs: _ends_far_sooner(theirs, ours)),
)


def speeds_of(trials: Sequence[Trial]) -> Iterator[Speed]:
    """Yield every measurement whose replies were judged, the soak's too."""
    for trial in trials:
        yield from filter(None, (*trial.speeds, *trial.further, trial.soak))


def regression(trials: Sequence[Trial], others: Sequence[Trial], rules: Sequence[Rule], whose: str) -> Failure | None:
    """Return the first rule by which `trials` fare clearly worse than `others`, which a message calls `whose`.

    Only requests that both sides were sent are compared, so one that fails under any settings counts against nobody.
    """
    ours, theirs = _by_request(trials), _by_request(others)
    pairs = [(endings, theirs[request]) for request, endings in ours.items() if request in theirs]
    for rule in rules:
        worse = [found for mine, other in pairs if (found := _worse(rule, mine, other))]
        better = sum(bool(_worse(rule, other, mine)) for mine, other in pairs)
        # Settings that fail a request once and serve it another time show that such failures come by chance.
        is_usual = better or any(
            rule.is_worse(one, another) for _, other in pairs for one in other for another in other
        )
        is_often = sum(map(len, worse)) >= rule.enough and len(worse) >= rule.share * len(pairs)
        if (is_often and not is_usual) or _sign_test(len(worse), better) < criteria.FLAW_SIGNIFICANCE:
            statuses = sorted({ending.status or 0 for found in worse for ending in found} - {0, 200})
            line = f"{len(worse)} of {len(pairs)} requests" + "".join(f", HTTP {status}" for status in statuses)
            return Failure(rule.cause.format(whose), "probe", lines=(line,))
    return None


def has_unmatched_errors(trials: Sequence[Trial], others: Sequence[Trial]) -> bool:
    """Tell whether `trials` failed to serve a request that `others` were never sent."""
    known = _by_request(others)
    return any(not all(map(_served, ours)) for request, ours in _by_request(trials).items() if request not in known)


def _by_request(trials: Sequence[Trial]) -> _ByRequest:
    found: _ByRequest = {}
    for speed in speeds_of(trials):
        for ending in speed.endings:
            found.setdefault((speed.workload, speed.depth, ending.prompt), []).append(ending)
    return found


def _worse(rule: Rule, ours: Sequence[Ending], theirs: Sequence[Ending]) -> list[Ending]:
    """Return those of our endings of one request that are worse than every one of theirs."""
    return [ending for ending in ours if all(rule.is_worse(ending, other) for other in theirs)]


def _sign_test(worse: int, better: int) -> float:
    """Return the chance of so many worse requests among those that differ, if both sides are alike."""
    differing = worse + better
    return sum(math.comb(differing, count) for count in range(worse, differing + 1)) / (1 << differing)
