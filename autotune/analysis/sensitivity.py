"""Which knob did what: effects on speed and quality, interactions, the winner's changes, and speed by token count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.compared import by_knobs
from autotune.analysis.contrasts import Change, Contrasts, independent_pairs, unshrunk
from autotune.analysis.findings import Effect, Findings, Reading, Sensitivity, TokenCurve, TokenPoint
from autotune.models import priors
from autotune.models.figures import Figure, Noise, grouped
from autotune.models.fits import DRAFTED, objective_model, quality_observations
from autotune.models.interval import Interval
from autotune.models.priors import Prior
from autotune.models.regression import Fit
from autotune.models.speculation import acceptance, token_shapes
from autotune.models.threads import on_one_thread
from autotune.records import Objective, Study, Trial
from autotune.space import METHOD, TOKENS, Knob, Settings, Value, changes, holds, key_of, same, spell

Contexts = Callable[[Contrasts, Change], Sequence[Settings]]


@on_one_thread
def sensitivity(study: Study, findings: Findings) -> Sensitivity:
    """Speed is a ratio and quality is in points gained. An effect is averaged over the settings in which it ran."""
    if not any(trial.outcome == "measured" for trial in study.trials):
        untested = [change for knob in study.space.knobs for change in _changes_of(knob, study, ())]
        return Sensitivity(
            tuple(Effect(c.values, c.instead_of, None, None, "not tested", "not tested", 0) for c in untested)
        )
    reader = _Reader(study, findings)
    singles = reader.single_changes()
    effects = reader.effects(singles, Contrasts.contexts)
    if knobs := by_knobs(study):
        of_knobs = _Reader(knobs, replace(findings, avoid=()))
        effects += of_knobs.effects(of_knobs.single_changes(), Contrasts.contexts)
    winner = findings.verdict.settings if findings.verdict else study.baseline
    return Sensitivity(
        effects=effects,
        interactions=reader.interactions(singles),
        contributions=reader.effects(_winning_changes(winner, study), lambda *_: [winner]),
        curves=tuple(reader.curves()),
    )


def _changes_of(knob: Knob, study: Study, ran: Sequence[Trial]) -> list[Change]:
    """Each value against the baseline's. On a branch that the baseline is not on: against the first that ran."""
    if knob.active(study.baseline):
        branch, settings = {}, [study.baseline]
    else:
        branch = dict([knob.when] if knob.when else [])
        settings = [trial.settings for trial in ran if knob.active(trial.settings)]
    return [
        Change({**branch, knob.name: value}, {**branch, knob.name: anchor})
        for anchor in [each[knob.name] for each in settings if knob.name in each][:1]
        for value in knob.values
        if not same(value, anchor)
    ]


def _winning_changes(winner: Settings, study: Study) -> list[Change]:
    """A new method and the knobs that come with it are one change."""
    changed = changes(study.baseline, winner)
    parents = {knob.name: knob.when[0] for knob in study.space.knobs if knob.when and knob.when[0] in changed}
    families = grouped((name for name in winner if name in changed or name in parents), lambda n: parents.get(n, n))
    return [
        Change({name: winner[name] for name in names}, {head: study.baseline[head]})
        for head, names in families.items()
        if head in study.baseline
    ]


class _Reader:
    """Puts questions to the regressions of the deciding objective, of decode speed and of quality."""

    def __init__(self, study: Study, findings: Findings) -> None:
        self._assessment = assessment = Assessment(study)
        self._study, self._encoding, timing = assessment.study, assessment.evidence.encoding, assessment.timing
        self._crashes = [avoid.values for avoid in findings.avoid if avoid.harm == "crashed"]
        self.ran = [trial for trial in self._study.trials if trial.outcome in ("measured", "damaged")]
        self._sound = [trial for trial in timing.trials if trial.speed]
        # Trials have other conversations only where latency decides and its factors set them on one footing.
        self._turns = timing.turns if timing.lead == "latency" else None
        self._speed = self._of_figure("speed", self._turns.decode_tps if self._turns else timing.figure("speed"))
        self._lead = self._speed if timing.lead == "speed" else self._of_figure(timing.lead, timing.figure(timing.lead))
        self._quality = list(self._of_quality())

    def single_changes(self) -> list[Change]:
        found = [change for knob in self._encoding.knobs for change in _changes_of(knob, self._study, self.ran)]
        further = [{knob.name: value} for knob in self._study.space.knobs for value in knob.beyond]

        def is_known(change: Change) -> bool:
            ran = any(holds(trial.settings, change.values) for trial in self.ran)
            return ran or change.values in listed or not any(holds(change.values, part) for part in further)

        listed = [c.values for knob in self._study.space.knobs for c in _changes_of(knob, self._study, self.ran)]
        return list(filter(is_known, found))

    def _of_figure(self, objective: Objective, figure: Figure) -> list[Contrasts]:
        """Garbage can decode at any speed, so damaged trials answer only what the sound ones cannot."""
        damaged = [trial for trial in self.ran if trial.outcome == "damaged" and trial.speed and figure(trial)]
        everything = sorted(self._sound + damaged, key=lambda trial: trial.number)
        found = []
        for pool in (self._sound, everything) if damaged else (self._sound,):
            trials = [trial for trial in pool if figure(trial)]
            if fit := objective_model(self._encoding, trials, objective, figure):
                # Started too low, the fit takes a noisy host's scatter for interactions.
                noise = max(priors.TABLE.noise, math.sqrt(Noise.between_boots(trials, figure).variance))
                shapes = token_shapes(self._encoding, trials) if objective in DRAFTED else []
                share = self._turns.decode_share if self._turns and objective == "latency" else 1.0
                shapes = [replace(shape, mean=share * shape.mean, factors=share * shape.factors) for shape in shapes]
                free = unshrunk(fit, replace(priors.TABLE, noise=noise), shapes)
                found.append(Contrasts(self._study, free, trials, self._boots, noise_known=False))
        return found

    def _of_quality(self) -> Iterator[Contrasts]:
        """Its noise is known from the spread of the items."""
        scoring = self._assessment.scoring
        scored = [(c, pair) for c in self._assessment.evidence.candidates.values() if (pair := scoring.pair(c))]
        if not scored:
            return
        standard = [candidate for candidate, _ in scored].index(scoring.standard)
        seen = quality_observations(self._encoding, [(c.settings, pair) for c, pair in scored], standard)
        unit = max(scoring.max_loss, priors.LEAST_QUALITY_UNIT)
        typical = math.sqrt(unit * max(unit, float(np.ptp(seen.values))))
        prior = Prior(effect=typical, noise=priors.QUALITY_NOISE_SHARE * unit)
        free = unshrunk(Fit(self._encoding, seen, prior), prior)
        yield Contrasts(self._study, free, (t for t in self.ran if t.items), self._boots, noise_known=True)

    def _boots(self, settings: Settings) -> bool:
        asked = key_of(settings) in self._assessment.evidence.candidates
        return (asked or self._study.space.allows(settings)) and not any(
            holds(settings, part) for part in self._crashes
        )

    def effects(self, singles: Sequence[Change], contexts: Contexts) -> tuple[Effect, ...]:
        """One for each change, then one for each group of changes that only ever came together."""
        effects = [self._effect(change, contexts) for change in singles]
        groups = [
            *_inseparable([c for c, e in zip(singles, effects, strict=True) if not e.speed], self._speed, contexts),
            *_inseparable([c for c, e in zip(singles, effects, strict=True) if not e.quality], self._quality, contexts),
        ]
        joint = (self._effect(group, contexts) for group in {key_of(g.values): g for g in groups}.values())
        return (*effects, *(effect for effect in joint if effect.speed or effect.quality))

    def _effect(self, change: Change, contexts: Contexts) -> Effect:
        effect = self._ask(change, lambda contrasts: contrasts.effect(change, contexts(contrasts, change)))
        divergences = self._assessment.scoring.divergences
        return replace(effect, divergence=divergences.effect(change.values, change.instead_of) if divergences else None)

    def interactions(self, singles: Sequence[Change]) -> tuple[Effect, ...]:
        """Those that matter, the largest first."""
        tried = [change for change in singles if any(holds(trial.settings, change.values) for trial in self.ran)]
        found = (self._interaction(*pair) for pair in independent_pairs(tried))
        return tuple(sorted((effect for effect in found if self._size(effect) >= 1), key=self._size, reverse=True))

    def _interaction(self, one: Change, other: Change) -> Effect:
        return self._ask(Change.joint([one, other]), lambda contrasts: contrasts.interaction(one, other))

    def _size(self, effect: Effect) -> float:
        """The least that its intervals allow, in units of the least that matters."""
        points = max(self._study.max_loss * criteria.LEAST_INTERACTION_LOSS, 0.01)
        return max(_distance(effect.speedup, 1) / criteria.LEAST_INTERACTION, _distance(effect.quality, 0) / points)

    def _ask(self, change: Change, question: Callable[[Contrasts], Interval | None]) -> Effect:
        pools = (self._speed, self._lead, self._quality)
        speed, lead, quality = (next(filter(None, map(question, pool)), None) for pool in pools)
        luck = self._luck(change)
        speed = _as_ratio(speed).widened(luck) if speed else None
        lead = _as_ratio(lead).widened(luck * (self._turns.decode_share if self._turns else 1.0)) if lead else None
        quality = _on_the_scale(quality) if quality else None
        trials = sum(holds(trial.settings, change.values) for trial in self.ran)
        readings = _reading(speed, 1), _reading(quality, 0)
        return Effect(change.values, change.instead_of, speed, quality, *readings, trials, lead, _reading(lead, 1))

    def _luck(self, change: Change) -> float:
        """The doubt that the sample of text leaves in a change's effect on decode speed."""
        having = [trial.settings for trial in self._sound if holds(trial.settings, change.values)]
        if not self._turns or not having:
            return 0.0
        return self._turns.text_doubt(having[-1], change.undone(having[-1], self._study))

    def curves(self) -> Iterator[TokenCurve]:
        """One for each method that was measured."""
        for knob in self._study.space.knobs if self._lead else ():
            trials = [trial for trial in self._sound if knob.name == TOKENS and knob.active(trial.settings)]
            values = {*knob.values, *(trial.settings.get(TOKENS) for trial in trials)}
            counts = sorted(value for value in values if type(value) is int)
            if trials and counts:
                method: Value = {**self._study.fixed, **trials[0].settings}.get(METHOD, "speculation")
                points = tuple(self._point(knob, count, trials) for count in counts)
                yield TokenCurve(spell(method), points, acceptance(trials, knob))

    def _point(self, knob: Knob, count: int, trials: Sequence[Trial]) -> TokenPoint:
        baseline, knobs = self._study.baseline, self._study.space.knobs
        family = {n for k in knobs if k.when and knob.when and k.when[0] == knob.when[0] for n in (k.name, k.when[0])}
        settings = {
            **{name: value for name, value in baseline.items() if name not in family},
            **{name: value for name, value in trials[0].settings.items() if name in family},
            TOKENS: count,
        }
        speedup = _as_ratio(self._lead[0].contrast([(1, settings), (-1, baseline)]))
        return TokenPoint(count, speedup, any(holds(trial.settings, {TOKENS: count}) for trial in trials))


def _inseparable(unanswered: Sequence[Change], pool: Sequence[Contrasts], contexts: Contexts) -> list[Change]:
    """Joint changes, of those that ran in exactly the same settings."""
    groups: defaultdict[tuple[str, ...], list[Change]] = defaultdict(list)
    for change in unanswered if pool else ():
        group = groups[tuple(map(key_of, contexts(pool[-1], change)))]
        if not any(change.values.keys() & other.values.keys() for other in group):  # a method covers its own knobs
            group.append(change)
    return [Change.joint(group) for ran_in, group in groups.items() if ran_in and len(group) > 1]


def _distance(interval: Interval | None, point: float) -> float:
    if interval is None or interval.low is None or interval.high is None:
        return 0.0
    return max(0.0, interval.low - point, point - interval.high)


def _as_ratio(log: Interval) -> Interval:
    low, high = (None if bound is None else math.exp(bound) for bound in (log.low, log.high))
    return Interval(math.exp(log.estimate), low, high)


def _on_the_scale(points: Interval) -> Interval:
    low, high = (None if bound is None else min(max(bound, -100.0), 100.0) for bound in (points.low, points.high))
    return Interval(min(max(points.estimate, -100.0), 100.0), low, high)


def _reading(effect: Interval | None, unchanged: float) -> Reading:
    if effect is None:
        return "not tested"
    if effect.low is not None and effect.low > unchanged:
        return "raises"
    return "lowers" if effect.high is not None and effect.high < unchanged else "no measurable effect"
