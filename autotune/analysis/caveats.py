"""What a reader should know beside the verdict: values to avoid, other winners, drift and warnings."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.analysis.contest import Contest
from autotune.analysis.evidence import Evidence, Standing
from autotune.analysis.findings import Avoid, Verdict, WorkloadWinner
from autotune.models.faults import Faults
from autotune.models.figures import (
    Figure,
    Noise,
    figure_of,
    grouped,
    log_figures,
    ratio,
    sampling_variance,
    settings_key,
)
from autotune.models.interval import Interval
from autotune.records import Trial
from autotune.space import changes, describe, holds, key_of

Cell = tuple[str, int, int]  # workload, concurrency, depth
_CLEAR_LEAD = 1.02
_UNKNOWN_BOOT_MARGIN = 0.1  # in log speed, where no settings was repeated


def values_to_avoid(evidence: Evidence) -> tuple[Avoid, ...]:
    found = []
    for stage, faults in evidence.faults.items():
        for values, trials in faults.explanations():
            causes = Counter(t.cause or f"failed {', '.join(evidence.baseline_failures)}" for t in trials)
            numbers = tuple(trial.number for trial in trials)
            found.append(
                Avoid(
                    values, "damaged" if stage == "checks" else "crashed", max(causes, key=causes.__getitem__), numbers
                )
            )
    scored = [s for s in evidence.standings.values() if s.outcome == "measured" and evidence.loss(s)]
    exact = [s for s in scored if evidence.is_deterministic and (evidence.suite.geometric or evidence.rounds(s) >= 2)]
    beyond = [s for s in exact if s.pair and s.pair.loss.estimate > evidence.max_loss]
    harmed = [s for s in scored if evidence.is_lossy(s) or s.safety_regressions or s in beyond]
    sound = [s for s in scored if s not in harmed and s.pair and s.pair.loss.estimate <= evidence.max_loss]
    failed, passed = ([standing.measured[0] for standing in side] for side in (harmed, sound))
    faults = Faults(evidence.encoding, evidence.causes, failed, passed, odds=0.05, escape=0.1)
    for values, trials in faults.explanations():
        harm = _harm([evidence.standings[settings_key(trial)] for trial in trials])
        found.append(Avoid(values, "quality", harm, tuple(trial.number for trial in trials)))
    return tuple(_merged(evidence, alike) for alike in grouped(found, lambda avoid: key_of(avoid.values)).values())


def _merged(evidence: Evidence, alike: Sequence[Avoid]) -> Avoid:
    """Values that do harm in several ways are named once, for the worst."""
    trials = sorted({number for avoid in alike for number in avoid.trials})
    cause = "; ".join(dict.fromkeys(avoid.cause for avoid in alike))
    failed = [trial.settings for trial in evidence.finished if trial.number in trials]
    sound = evidence.study.as_resolved if evidence.reference is evidence.baseline else evidence.reference.settings
    details = {knob.name for knob in evidence.study.space.knobs if knob.when}  # their method speaks for them
    only_with = {
        name: value
        for name, value in changes(sound, failed[0]).items()
        if name not in alike[0].values.keys() | details and all(holds(settings, {name: value}) for settings in failed)
    }
    return replace(alike[0], cause=cause, trials=tuple(trials), only_with=only_with)


def _harm(standings: Sequence[Standing]) -> str:
    if unsafe := sorted({name for standing in standings for name in standing.safety_regressions}):
        return f"repeatedly fails the safety scenario {', '.join(unsafe)}"
    return f"settings with it lose about {min(s.pair.loss.estimate for s in standings if s.pair):.1f} points of quality"


def winners(contest: Contest, verdict: Verdict) -> tuple[WorkloadWinner, ...]:
    """The fastest acceptable settings for each workload, concurrency and depth, if they are not all the verdict's."""
    evidence = contest.evidence
    chosen = evidence.standings[key_of(verdict.settings)]
    rivals = [
        contender.standing
        for contender in contest.contenders.values()
        if contest.is_acceptable(contender) and contest.is_running(contender)
    ]
    cells = list(dict.fromkeys((s.workload, s.concurrency, s.depth) for t in chosen.measured for s in t.speeds))
    found = []
    for cell in cells:
        figure = _figure_in(cell)
        noise = Noise.between_boots(evidence.measured, figure)
        noise = noise if noise.freedom >= 2 else evidence.boot_noise
        # The verdict has already decided the first cell, on better evidence than this.
        leads = [(ratio(s.measured, chosen.measured, figure, noise), s) for s in rivals if cell != cells[0]]
        clear = [
            (lead, s)
            for lead, s in leads
            if lead and _is_clear(lead, _cell_variance(cell, s) + _cell_variance(cell, chosen))
        ]
        lead, best = max(clear, key=lambda entry: entry[0].estimate) if clear else (None, chosen)
        if speedup := ratio(best.measured, evidence.baseline.measured, figure, noise):
            speedup = Interval(1.0) if best is evidence.baseline else speedup
            found.append(WorkloadWinner(*cell, best.number, speedup, lead))
    return tuple(found) if any(winner.trial != verdict.trial for winner in found) else ()


def _is_clear(lead: Interval, sampling: float) -> bool:
    """Beyond both the noise between boots and the spread of the requests, which one pause can make large."""
    between = _UNKNOWN_BOOT_MARGIN if lead.low is None else math.log(lead.estimate / lead.low)
    return math.log(lead.estimate) > max(math.log(_CLEAR_LEAD), math.hypot(between, 2.5 * math.sqrt(sampling)))


def _cell_variance(cell: Cell, standing: Standing) -> float:
    """Requests that ran together share their luck, so a batch counts as one."""
    speeds = [s for t in standing.measured for s in t.speeds if (s.workload, s.concurrency, s.depth) == cell]
    return sum(sampling_variance(speed) * speed.concurrency for speed in speeds) / max(1, len(speeds)) ** 2


def _figure_in(cell: Cell) -> Figure:
    return lambda trial: next(
        (s.decode_tps for s in trial.speeds if (s.workload, s.concurrency, s.depth) == cell), None
    )


def drift(evidence: Evidence) -> Interval | None:
    """The later half of the baseline's boots on each host over the earlier half."""
    early: list[Trial] = []
    late: list[Trial] = []
    for boots in grouped(evidence.baseline.measured, lambda trial: trial.host).values():
        # Halves in time, since confirmation boots come close together.
        middle = (boots[0].number + boots[-1].number) / 2
        early += [trial for trial in boots if trial.number <= middle]
        late += [trial for trial in boots if trial.number > middle]
    # Drift itself must not count as noise, so only repeats within one half are pooled.
    turn = min((trial.number for trial in late), default=0)
    repeats = grouped(evidence.measured, lambda trial: (trial.host, settings_key(trial), trial.number >= turn))
    figure = figure_of(evidence.lead)
    return ratio(late, early, figure, Noise.within(log_figures(boots, figure) for boots in repeats.values()))


def warnings(evidence: Evidence, drifted: Interval | None) -> Iterator[str]:
    if throttled := [trial for trial in evidence.measured if trial.readings.throttled]:
        yield f"The GPU was throttled during {_named(throttled)}, which may understate the speed."
    idle = [(t, knob, why) for t in evidence.finished if t.boot for knob, why in t.boot.no_effect.items()]
    for knob, rows in grouped(idle, lambda row: row[1]).items():
        yield f"{knob} had no effect in {_named([row[0] for row in rows])}: {rows[0][2].rstrip('.')}."
    lengths = grouped(evidence.measured, lambda trial: trial.boot.context_tokens if trial.boot else None)
    if len(known := {length: trials for length, trials in lengths.items() if length}) > 1:
        each = "; ".join(f"{length} tokens in {_named(trials)}" for length, trials in known.items())
        yield f"The context lengths differ, which confounds speed, memory and KV capacity: {each}."
    if drifted and drifted.low and drifted.high and not drifted.low <= 1 <= drifted.high:
        yield f"The baseline's speed drifted by {drifted.estimate - 1:+.1%} during the study."
    yield from _gaps(evidence)


def _gaps(evidence: Evidence) -> Iterator[str]:
    study = evidence.study
    plain = evidence.standings.get(key_of(study.plain)) if study.plain is not None else None
    if plain and not plain.measured:
        yield f"Plain settings ({describe(plain.settings)}) failed, so damage in your own recipe would go unseen."
    if failed := [trial for trial in evidence.baseline.trials if trial.outcome != "measured"]:
        yield f"Your own recipe failed in {_named(failed)}: {failed[0].cause}."
    if len(evidence.items) < len(evidence.suite.items):
        yield f"The budget allowed only {len(evidence.items)} of the suite's {len(evidence.suite.items)} items."
    standings = evidence.standings.values()
    if blank := [s.trials[0] for s in standings if evidence.is_unscorable(s)]:
        yield f"The suite could not score the replies of {_named(blank)}, whose quality is therefore unknown."
    for objective in study.goal.objectives:
        if objective != "quality" and not any(map(figure_of(objective), evidence.measured)):
            yield f"No trial could measure {objective}, so the front leaves it out."


def _named(trials: Sequence[Trial]) -> str:
    numbers = ", ".join(str(trial.number) for trial in trials[:8])
    more = f" and {len(trials) - 8} more" if len(trials) > 8 else ""
    return f"trial{'s' * (len(trials) > 1)} {numbers}{more}"
