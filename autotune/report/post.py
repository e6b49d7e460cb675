"""One screen of Markdown for a forum. Its reader never saw the study, so rows have letters and nothing is "yours"."""

from __future__ import annotations

import re
import statistics
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from autotune.analysis.findings import Candidate
from autotune.report import amounts, commands, markdown, study_file, verdict, wording
from autotune.report.blocks import Block, Bullets, Chart, Code, Facts, Readings, Table, Text
from autotune.report.review import Review
from autotune.report.sections import effects, front, provenance, quality, ranking, reproduce
from autotune.report.sections.speed import concurrency_charts
from autotune.space import TOKENS, changes

MOST_LINES = 59  # one screen
_MOST_PICTURES = 2
_LONG_CURVE = 4  # measured draft lengths; fewer are as clear in the table
_ORIGINAL = "the original recipe"
_MOST_ROWS, _FEWEST_ROWS = 10, 4  # below the second, lists are packed to make room
_TRIAL = re.compile(r"( \()?\b([Tt])rial (\d+)(?(1)\))")
_TRIALS = re.compile(r"\btrials \d+(, \d+)*( and \d+ more)?")
_YOURS = {
    "your recipe": _ORIGINAL,
    "Your recipe": "The original recipe",
    "Your prompts": "The prompts",
    "your own prompts": "other prompts",
}


@dataclass(frozen=True)
class _Fit:
    """One way to lay the post out."""

    rows: int
    packed: bool  # lists run on in one line, and so does the command


def post(review: Review, picture: Callable[[Chart], str] | None) -> str:
    """Write the post with as many rows as fit the screen. `picture` saves a chart and gives its address."""
    needed = min(len(_always_shown(review)), len(string.ascii_uppercase))
    fits = [_Fit(rows, packed=False) for rows in range(_MOST_ROWS, max(needed, _FEWEST_ROWS) - 1, -1)]
    fits += [_Fit(rows, packed=True) for rows in range(max(needed, _MOST_ROWS), 1, -1)]
    for fit in fits:
        blocks = list(_Post(review, fit).blocks())
        if len(markdown.render(blocks, lambda chart: chart.name, captions=False).splitlines()) <= MOST_LINES:
            break
    return markdown.render(blocks, picture, captions=False) + "\n"


def _always_shown(review: Review) -> list[Candidate]:
    asked = review.candidates if review.study.is_comparison else map(review.candidate, review.tries)
    found = (*review.principals, *review.recommended, *asked)
    return list({candidate.trial: candidate for candidate in found if candidate}.values())


def _words(block: Text | Readings) -> str:
    if isinstance(block, Text):
        return block.text
    text = "; ".join(map(str, block.items))
    return f"{text[:1].upper()}{text[1:]}."


def _workload(review: Review) -> str:
    """Give the sizes of the mean turn that the estimates are for, since the reader may not have the prompts."""
    trials = [trial for trial in review.finished if trial.outcome == "measured" and trial.speeds]
    speeds = [speed for trial in trials for speed in (trial.speeds[0], *trial.further)]
    # A prompt counts once, as the first boot to send it had it.
    samples = {sample.prompt: sample for speed in reversed(speeds) for sample in speed.samples}.values()
    if not samples:
        return ""
    first = speeds[0]
    place = wording.conditions(review.workload(first.workload), first.concurrency, depth=0)
    parts = [f"{place}, depth {first.depth:,}"]
    sizes = {"prompts": [s.prompt_tokens for s in samples], "replies": [s.completion_tokens for s in samples]}
    for what, counts in sizes.items():
        if known := sorted(filter(None, counts)):
            spread = f" (mean; {known[0]:,} to {known[-1]:,})" if known[0] < known[-1] else ""
            parts.append(f"{what} of {statistics.fmean(known):,.0f} tokens{spread}")
    return "; ".join(parts)


class _Post:
    """The blocks of a post in one layout."""

    def __init__(self, review: Review, fit: _Fit) -> None:
        self._review, self._fit = review, fit
        wanted = _always_shown(review)
        wanted += [c for c in review.candidates if c.outcome == "measured" and c not in wanted]
        self._rows = [candidate for candidate in review.candidates if candidate in wanted[: fit.rows]]
        self._rows.sort(key=lambda row: row is not review.chosen)
        self._letters = {row.trial: letter for row, letter in zip(self._rows, string.ascii_uppercase, strict=False)}

    def blocks(self) -> Iterator[Block]:
        review = self._review
        yield Text(f"{provenance.model_name(review.study) or review.study.name}, tuned with autotune", "heading")
        yield from map(self._public_text, verdict.alarms(review))
        yield self._public_text(Text(verdict.headline(review), "lead"))
        yield self._setup()
        if (decided := review.verdict) is None or review.chosen is None:
            return
        reason = [] if decided.kind == "better" else [Text(wording.sentence(decided.reason))]
        changed = "; ".join(review.transitions(review.chosen))
        reason += [Text(f"What changes: {changed}.")] if changed else []
        said: list[Text | Readings] = [*reason, *verdict.findings(review, decided)]
        yield self._list([self._in_public(_words(block)) for block in said])
        yield from self._ranking()
        if avoid := review.findings.avoid:
            yield self._list([self._in_public(f"Avoid {verdict.avoided(found)}") for found in avoid])
        yield from self._commands(review.chosen)
        yield from self._pictures()

    def _commands(self, chosen: Candidate) -> Iterator[Code]:
        study, width = self._review.study, 10**6 if self._fit.packed else commands.WIDTH
        lines = []
        if (trial := self._review.served(chosen)).argv:
            lines += [f"# The server of {wording.one_line(self._name(chosen))}", commands.server(trial, width)]
        if study.sources:  # a simulated study has no recipe
            lines += ["# The study", *study_file.public_commands(study, width)]
        if lines:
            yield Code("\n".join(lines), "sh")

    def _list(self, items: list[str]) -> Block:
        return Text(" ".join(items)) if self._fit.packed else Bullets(items)

    def _setup(self) -> Facts:
        """List what the study ran on, without any host's name or address."""
        study = self._review.study
        machines = [pins.machine for pins in study.pins.values()]
        hardware = [
            ", ".join(
                filter(
                    None, (m.get("gpu", "no GPU"), m.get("architecture"), m.get("driver") and f"driver {m['driver']}")
                )
            )
            for m in machines
        ]
        images = re.sub(r" = sha256:(\w{12})\w*", r" (\1)", reproduce.images(study))
        return Facts(
            {
                "Hardware": "\n".join(dict.fromkeys(hardware)) or "not recorded",
                "Image": "\n".join(filter(None, (images or "none", reproduce.engine(study)))),
                "Model": provenance.model_name(study),
                "Workload": self._in_public(_workload(self._review)),
            }
        )

    def _ranking(self) -> Iterator[Block]:
        review = self._review
        yield Table([self._row(row) for row in self._rows], ("Row",), marked=ranking.position(review, self._rows))
        yield self._list([self._legend(row) for row in self._rows])
        notes = [
            "tok/s is decode per stream, and a turn is one request with its whole reply.",
            self._in_public(ranking.legend(review)),
        ]
        if review.study.suite and review.study.suite.items:
            notes.append("Score is the quality out of 100; min and max span it and each whole run of the tests.")
        if hidden := len(review.candidates) - len(self._rows):
            notes.append(f"Not shown: {wording.count(hidden, 'more combination')} that ranked lower or failed.")
        yield Text(" ".join(notes), "quiet")

    def _legend(self, candidate: Candidate) -> str:
        review = self._review
        knobs = review.transitions(candidate) if review.study.is_comparison else []  # a recipe's name does not tell
        if candidate is review.baseline and not review.study.is_comparison:
            varied = {name for row in self._rows for name in changes(candidate.settings, row.settings)} | {TOKENS}
            knobs = wording.transitions({}, {name: v for name, v in candidate.settings.items() if name in varied})
        words = "; ".join([self._in_public(ranking.described(review, candidate, in_full=True)), *knobs])
        return f"{self._letters[candidate.trial]}: {words}."

    def _row(self, candidate: Candidate) -> dict[str, str]:
        review = self._review
        others = [name for name in dict.fromkeys(("prefill", "latency", review.lead)) if name not in ("speed", "ttft")]
        return {
            "Row": self._letters[candidate.trial],
            **{column: cell or "-" for column, cell in quality.spread(review, candidate).items()},
            "tok/s": ranking.cell(review, candidate, "speed") or "-",
            "TTFT": ranking.cell(review, candidate, "ttft") or "-",
            **{amounts.heading(objective): ranking.cell(review, candidate, objective) for objective in others},
            ranking.GAIN: ranking.gain(review, candidate),
        }

    def _pictures(self) -> list[Chart]:
        review = self._review
        fronts = list(front.front_charts(review, lambda candidate: self._letters.get(candidate.trial, "")))
        fronts.sort(key=lambda chart: not chart.name.endswith("quality"))
        gains = effects.effect_charts(review, review.sensitivity.effects)
        # What the study asked about comes first: several concurrencies, or many draft lengths.
        asked: list[Chart] = []
        if len({cell.concurrency for cell in review.findings.cells}) > 1:
            asked += islice(concurrency_charts(review, self._name, ("latency", "throughput")), 1)
        if any(sum(point.measured for point in curve.points) >= _LONG_CURVE for curve in review.sensitivity.curves):
            asked += islice(effects.draft_charts(review), 1)
        return [*asked, *fronts[:1], *islice(gains, 1)][:_MOST_PICTURES]

    def _name(self, candidate: Candidate | None) -> str:
        if candidate is None:
            return "another combination"
        if self._review.study.is_comparison:
            return self._review.label(candidate)
        if candidate.trial in self._letters:
            return f"row {self._letters[candidate.trial]}"
        return f"the run with {self._review.label(candidate)}"

    def _public_text(self, block: Text) -> Text:
        return replace(block, text=self._in_public(block.text))

    def _in_public(self, text: str) -> str:
        """Reword a sentence of the verdict for a reader who has neither the trials nor the owner's files."""

        def renamed(match: re.Match[str]) -> str:
            bracket, initial, number = match.groups()
            if bracket:
                return ""
            is_known = any(trial.number == int(number) for trial in self._review.study.trials)
            name = self._name(self._review.candidate_of(int(number)) if is_known else None)
            return name[0].upper() + name[1:] if initial == "T" and not self._review.study.is_comparison else name

        text = _TRIAL.sub(renamed, _TRIALS.sub("several runs", text))
        for own, public in _YOURS.items():
            text = text.replace(own, public)
        for workload in self._review.study.probes.workloads:
            if workload.file:
                is_recording = any(prompt.turns for prompt in workload.prompts)
                text = text.replace(workload.file, "recorded traffic" if is_recording else "private prompts")
        return text
