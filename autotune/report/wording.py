"""Figures and settings as a person reads them. What was not measured is an empty string."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

from autotune.analysis.findings import Avoid
from autotune.models.interval import Interval
from autotune.records import Study
from autotune.space import METHOD, RECIPE, TOKENS, Settings, changes, spell

# The only two names that a reader meets: for the baseline, and for the reference where that is not the baseline.
YOUR_RECIPE = "your recipe"
PLAIN = "plain settings"
# A view that shows a measurement beside an estimate gives this reason for their difference.
WHY_ESTIMATES_DIFFER = (
    "The estimates differ, because they pool all boots and are for the workload's mean turn at equal reply lengths, "
    "while one boot timed only some of the prompts."
)

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
# Control characters but tab and newline, marks that reverse the reading order, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Replace whatever in `text` a terminal would obey or a file could not hold."""
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", re.sub(r"\r\n?", "\n", text)))


def capitalised(text: str) -> str:
    """Capitalise the start of a sentence, unless it is a recipe's own name."""
    return text[0].upper() + text[1:] if text.startswith((YOUR_RECIPE, PLAIN, "trial ", "at ", "on ")) else text


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def wrapped(text: str, width: int, indent: str | None = None) -> str:
    """Fold each line at spaces, under its own indentation or `indent`. A path or a link is never broken."""
    lines = []
    for line in printable(text).split("\n"):
        hanging = line[: len(line) - len(line.lstrip())] if indent is None else indent
        folded = textwrap.fill(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
        lines.append(line if len(line) <= width else folded)
    return "\n".join(lines)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3].rstrip() + "..."


def sentence(text: str) -> str:
    text = text.strip()
    return text if not text or text[-1] in ".!?" else f"{text}."


def listed(words: Sequence[str]) -> str:
    """Join words as `a, b and c`."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}" if amount == 1 else f"{amount} {noun}s"


def trial_list(numbers: Iterable[int], most: int = 8) -> str:
    names = [str(number) for number in numbers]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{'trial' if len(names) == 1 else 'trials'} {', '.join(names[:most])}{more}"


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def bounds(interval: Interval) -> tuple[float, float] | None:
    low, high = finite(interval.low), finite(interval.high)
    return None if low is None or high is None else (low, high)


def figure(value: float | None) -> str:
    if (value := finite(value)) is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.1f}"


def whole(value: float | None) -> str:
    return "" if finite(value) is None else f"{value:,.0f}"


def share(value: float | None) -> str:
    return "" if finite(value) is None else f"{value:.0%}"


def percent(ratio: float) -> str:
    """Format a ratio as a signed change. A small one keeps a decimal, so that a bound above 1 does not read as 0."""
    change = 100 * (ratio - 1)
    return f"{change:+z.1f}%" if abs(change) < 2.95 else f"{change:+.0f}%"


def file_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes < 1e8 else f"{size_bytes / 1e9:.1f} GB"


def duration(seconds: float) -> str:
    """Format seconds as `--budget` takes them, to the minute beyond an hour."""
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60}m".removesuffix(" 0m")
    return f"{minutes}m {rest}s".removesuffix(" 0s") if minutes else f"{rest}s"


def baseline_name(study: Study) -> str:
    return spell(study.baseline[RECIPE]) if study.is_comparison else YOUR_RECIPE


def assignments(settings: Settings) -> str:
    """Format settings as `speculative_method=mtp with prefix_caching=true`."""
    values = [f"{name}={spell(value)}" for name, value in settings.items()]
    return " with ".join(filter(None, (*values[:1], listed(values[1:]))))


def untested_without(avoid: Avoid) -> str:
    """Say which other changes every failed trial had, since the values may or may not be harmless without those."""
    partners = listed([f"{name}={spell(value)}" for name, value in avoid.only_with.items()])
    return f" Each trial that showed this had {partners}; it is not known to be safe without that." if partners else ""


def telling(study: Study, values: Settings) -> Settings:
    """Leave out the values that always come with a method among `values`, such as its only drafter."""
    details = [knob for knob in study.space.knobs if knob.when and knob.name != TOKENS and knob.active(values)]
    pinned = [(knob.name, knob.values[0]) for knob in details if len(knob.values) == 1]
    return {name: value for name, value in values.items() if (name, value) not in pinned}


def label(study: Study, settings: Settings) -> str:
    """Name `settings` by what they change."""
    if study.is_comparison:
        return spell(settings[RECIPE])
    changed = brief(telling(study, changes(study.baseline, settings)))
    if changed and settings == study.plain:
        return f"{PLAIN}: {changed}"
    return changed or YOUR_RECIPE


def brief(settings: Settings) -> str:
    """Format settings as `kv_cache_dtype=fp8, mtp x2`."""
    tokens = settings.get(TOKENS) if METHOD in settings else None
    return ", ".join(
        f"{spell(value)} x{tokens}" if tokens and name == METHOD else f"{name}={spell(value)}"
        for name, value in settings.items()
        if not (tokens and name == TOKENS)
    )


def transitions(before: Settings, after: Settings) -> list[str]:
    """Write one line for each change: `speculative_method none -> mtp, 2 tokens`."""
    changed = changes(before, after)

    def value(settings: Settings, name: str) -> str:
        tokens = settings.get(TOKENS) if name == METHOD else None
        return spell(settings[name]) + (f", {tokens} token{'' if tokens == 1 else 's'}" if tokens else "")

    return [
        f"{name} {value(before, name)} -> {value(after, name)}" if name in before else f"{name} {value(after, name)}"
        for name in changed
        if not (name == TOKENS and METHOD in changed)
    ]


def conditions(workload: str, concurrency: int, depth: int) -> str:
    """Say where a speed was measured: `chat at 4 streams`."""
    return f"{at_depth(workload, depth)} at {count(concurrency, 'stream')}"


def at_depth(workload: str, depth: int) -> str:
    return f"{workload} (after {depth:,} tokens of context)" if depth else workload


def spent(study: Study, since_s: float = 0.0) -> str:
    """Say what a study has spent: `14 of 40 trials in 1h 20m of 8h`."""
    goal, done = study.goal, sum(trial.outcome not in (None, "interrupted") for trial in study.trials)
    trials = f"{done} of {count(goal.trials, 'trial')}" if goal.trials else count(done, "trial")
    is_overrun_by_tries = study.tries and study.elapsed_s > (goal.budget_s or 0)  # which are booted whatever the limits
    budget = f" of {duration(goal.budget_s)}" if goal.budget_s and not is_overrun_by_tries else ""
    return f"{trials} in {duration(study.elapsed_s + since_s)}{budget}"
