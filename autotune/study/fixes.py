"""A default study starts from what diagnosis finds: each fix's knobs join its space, and the fixes are booted first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from autotune.cells import named_cells
from autotune.diagnosis import Evidence, diagnose
from autotune.diagnosis.graphs import matched_sizes
from autotune.diagnosis.replies import thinking_note
from autotune.records import Finding, Study
from autotune.space import TOKENS, Exclusion, Knob, Settings, changes, holds, key_of
from autotune.spaces.apply import LaunchMaker, engine_in
from autotune.spaces.changes import with_changes
from autotune.spaces.widen import prospects_of

# Their fixes give up speed or precision for something else, so they are not combined with the others.
_TRADE_OFFS = ("broken_replies", "no_cache_hits", "preemptions", "kv_pool_full")


@runtime_checkable
class Diagnosable(Protocol):
    """A real server, which has pages and a log. A simulated one has neither."""

    def diagnose(self) -> Callable[[Study], Study]:
        """Examine the baseline's server, and return the edit that gives its study the findings."""


def is_diagnosed(study: Study) -> bool:
    """Tell whether findings shape this study. Any space but the default varies only what it names."""
    return study.asked.get("space") == "default"


def with_fixes(study: Study, evidence: Evidence, maker: LaunchMaker) -> Study:
    """Diagnose the baseline from `evidence`, and return the study with the findings, their knobs and suggestions.

    Knobs are only added, so this can be done again with more evidence, as long as only the baseline has been booted.
    """
    counts = {count for knob in study.space.knobs if knob.name == TOKENS for count in (*knob.values, *knob.beyond)}
    draft_counts = (0, *(count for count in counts if isinstance(count, int)))
    evidence = replace(evidence, streams=_streams(study), draft_counts=draft_counts)
    findings = diagnose(evidence)
    notes = tuple(dict.fromkeys(filter(None, (*study.notes, thinking_note(evidence)))))
    editor = _Editor(replace(study, findings=findings, notes=notes), maker)
    for finding in findings:
        editor.add_knobs(finding.set or {})
    # Graph sizes that fit the recipe's own token count may still miss another that the study tries.
    sizes = matched_sizes(evidence)
    eager = next((finding for finding in findings if finding.cause == "eager"), None)
    if eager is None:
        editor.add_knobs(sizes)
    elif eager.set and editor.varies(eager.set):
        editor.add_knobs(sizes, never_with={name: editor.study.baseline[name] for name in eager.set})
    return replace(editor.study, suggestions=editor.suggestions(findings, sizes))


def _streams(study: Study) -> tuple[int, ...]:
    """Return the numbers of streams that the study sends at once, with the one that decides first."""
    named = [cell.concurrency for cell in named_cells(study.probes)]
    most = prospects_of(study.probes, study.goal).streams
    return (most, *named) if study.goal.lead in ("throughput", "capacity") else (*named, most)


class _Editor:
    """Adds knobs to a study's space, and turns fixes into whole settings of it."""

    def __init__(self, study: Study, maker: LaunchMaker) -> None:
        self.study, self._maker = study, maker
        self._launch = maker.launch({**study.fixed, **study.baseline})
        self._engine = engine_in(self._launch.image, self._launch.engine, study.usages)

    def varies(self, fix: Settings) -> bool:
        return all(any(knob.name == name for knob in self.study.space.knobs) for name in fix)

    def add_knobs(self, fix: Settings, never_with: Settings | None = None) -> None:
        """Add the knobs of one fix, unless `--set` pins one of them, or the fix would be refused or change nothing."""
        study, engine = self.study, self._engine
        if set(map(engine.subject, fix)) & set(map(engine.subject, study.fixed)):
            return
        own = {
            name: engine.value_of(self._launch, name, study.facts, as_switch=isinstance(value, bool))
            for name, value in fix.items()
            if not self.varies({name: value})
        }
        new = changes(own, {name: fix[name] for name in own})
        own = {name: own[name] for name in new}
        fixed = self._maker.launch({**study.fixed, **study.baseline, **new})
        if fixed == self._launch or set(engine.refusals(fixed)) - set(engine.refusals(self._launch)):
            return
        exclusions = [
            Exclusion({one: new[one], other: own[other]}, "these flags change together")
            for one in new
            for other in new
            if one != other
        ]
        if never_with:
            exclusions.append(Exclusion({**never_with, **new}, "graph sizes change nothing while graphs are off"))
        space = replace(
            study.space,
            knobs=(*study.space.knobs, *(Knob(name, (own[name], new[name])) for name in new)),
            exclusions=(*study.space.exclusions, *exclusions),
            exempt=study.space.exempt and {**study.space.exempt, **own},
        )
        self.study = replace(
            study,
            space=space,
            baseline={**study.baseline, **own},
            plain=study.plain and {**study.plain, **own},
            tries=tuple({**own, **settings} for settings in study.tries),
        )

    def suggestions(self, findings: Sequence[Finding], sizes: Settings) -> tuple[Settings, ...]:
        """Return all the plain gains together, and then the worst finding's fix alone in case they fail together."""
        usable = [finding for finding in findings if finding.set and self._settings(finding.set)]
        together: Settings = {}
        for fix in (*(finding.set for finding in usable if finding.cause not in _TRADE_OFFS), sizes):
            if fix and (together or fix is not sizes) and self._settings({**fix, **together}):
                together = {**fix, **together}
        wanted = [together, *(finding.set for finding in usable[:1])]
        whole = {key_of(settings): settings for fix in wanted if fix and (settings := self._settings(fix))}
        return tuple(whole.values())

    def _settings(self, fix: Settings) -> Settings | None:
        """Return the baseline with a fix, if the space has such settings."""
        study = self.study
        if not self.varies(fix):
            return None
        settings = with_changes(study.space, study.as_resolved, fix, self._engine, self._launch, study.facts)
        knobs = [knob for knob in study.space.knobs if knob.active(settings)]
        is_listed = all(any(holds(settings, {knob.name: value}) for value in knob.values) for knob in knobs)
        if not is_listed or settings == study.baseline:
            return None
        return next(filter(study.space.allows, _and_its_neighbours(settings, knobs, fix)), None)


def _and_its_neighbours(settings: Settings, knobs: Sequence[Knob], fix: Settings) -> Iterator[Settings]:
    """Yield the settings, then those with one more change. A fix may need one, as a long draft needs a larger batch."""
    yield settings
    for knob in knobs:
        if knob.name not in fix and knob.name.startswith("-"):
            yield from ({**settings, knob.name: value} for value in knob.values)
