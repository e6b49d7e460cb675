"""Which knob did what: effects on speed and quality, interactions, the winner's changes, and speed by token count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from autotune.analysis.contrasts import Change, Contrasts, independent_pairs, unshrunk
from autotune.analysis.findings import Effect, Findings, Reading, Sensitivity, TokenCurve, TokenPoint
from autotune.models.encoding import encoding_of
from autotune.models.figures import Noise, figure_of, grouped
from autotune.models.fits import objective_model, quality_model
from autotune.models.interval import Interval
from autotune.models.regression import Prior
from autotune.models.speculation import acceptance, token_shapes
from autotune.records import Study, Trial
from autotune.space import METHOD, TOKENS, Knob, Settings, Value, changes, holds, key_of, same, spell

# Priors on the log of speed: a knob's effect, and the noise between boots.
_TYPICAL_EFFECT = 0.04
_LEAST_NOISE = 0.02
# There are many pairs to be lucky in, so an interaction is named only if its whole interval is beyond this.
_LEAST_SPEED_INTERACTION = 0.01
_LEAST_SHARE_OF_MAX_LOSS = 1 / 3

Contexts = Callable[[Contrasts, Change], Sequence[Settings]]


def sensitivity(study: Study, findings: Findings) -> Sensitivity:
    """Speed is a ratio and quality is in points gained. An effect is averaged over the settings in which it ran."""
    reader = _Reader(study, findings)
    singles = [change for knob in encoding_of(study).knobs for change in _changes_of(knob, study, reader.ran)]
    winner = findings.verdict.settings if findings.verdict else study.baseline
    return Sensitivity(
        effects=reader.effects(singles, Contrasts.contexts),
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
    """Puts questions to the regressions of speed and of quality."""

    def __init__(self, study: Study, findings: Findings) -> None:
        self._study = study
        self._crashes = [avoid.values for avoid in findings.avoid if avoid.harm == "crashed"]
        self.ran = [trial for trial in study.trials if trial.outcome in ("measured", "damaged")]
        timed = [trial for trial in self.ran if trial.speed]
        self._sound = [trial for trial in timed if trial.outcome == "measured"]
        # Garbage can decode at any speed, so damaged trials answer only what the sound ones cannot.
        pools = [self._sound, timed] if len(timed) > len(self._sound) else [self._sound]
        self._speed = [contrasts for pool in pools for contrasts in self._of_speed(pool)]
        self._quality = list(self._of_quality())

    def _of_speed(self, trials: Sequence[Trial]) -> Iterator[Contrasts]:
        if fit := objective_model(encoding_of(self._study), trials, "speed"):
            # Started too low, the fit takes a noisy host's scatter for interactions.
            noise = max(_LEAST_NOISE, math.sqrt(Noise.between_boots(trials, figure_of("speed")).variance))
            free = unshrunk(fit, Prior(effect=_TYPICAL_EFFECT, noise=noise), token_shapes(fit.encoding, trials))
            yield Contrasts(self._study, free, trials, self._boots, noise_known=False)

    def _of_quality(self) -> Iterator[Contrasts]:
        """Its noise is known from the spread of the items."""
        if fit := quality_model(self._study):
            unit = max(self._study.max_loss, 0.1)
            typical = math.sqrt(unit * max(unit, float(np.ptp(fit.seen.values))))
            free = unshrunk(fit, Prior(effect=typical, noise=unit / 10))
            yield Contrasts(self._study, free, (t for t in self.ran if t.items), self._boots, noise_known=True)

    def _boots(self, settings: Settings) -> bool:
        return self._study.space.allows(settings) and not any(holds(settings, part) for part in self._crashes)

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
        return self._ask(change, lambda contrasts: contrasts.effect(change, contexts(contrasts, change)))

    def interactions(self, singles: Sequence[Change]) -> tuple[Effect, ...]:
        """Those that matter, the largest first."""
        tried = [change for change in singles if any(holds(trial.settings, change.values) for trial in self.ran)]
        found = (self._interaction(*pair) for pair in independent_pairs(tried))
        return tuple(sorted((effect for effect in found if self._size(effect) >= 1), key=self._size, reverse=True))

    def _interaction(self, one: Change, other: Change) -> Effect:
        return self._ask(Change.joint([one, other]), lambda contrasts: contrasts.interaction(one, other))

    def _size(self, effect: Effect) -> float:
        """The least that its intervals allow, in units of the least that matters."""
        points = max(self._study.max_loss * _LEAST_SHARE_OF_MAX_LOSS, 0.01)
        return max(_distance(effect.speed, 1) / _LEAST_SPEED_INTERACTION, _distance(effect.quality, 0) / points)

    def _ask(self, change: Change, question: Callable[[Contrasts], Interval | None]) -> Effect:
        speed, quality = (next(filter(None, map(question, pool)), None) for pool in (self._speed, self._quality))
        trials = sum(holds(trial.settings, change.values) for trial in self.ran)
        ratio = _as_ratio(speed) if speed else None
        quality = _on_the_scale(quality) if quality else None
        return Effect(change.values, change.instead_of, ratio, quality, _reading(speed), _reading(quality), trials)

    def curves(self) -> Iterator[TokenCurve]:
        """One for each method that was measured."""
        for knob in self._study.space.knobs:
            trials = [trial for trial in self._sound if knob.name == TOKENS and knob.active(trial.settings)]
            counts = sorted(value for value in knob.values if type(value) is int)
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
        speedup = _as_ratio(self._speed[0].contrast([(1, settings), (-1, baseline)]))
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


def _reading(difference: Interval | None) -> Reading:
    if difference is None:
        return "not tested"
    if difference.low is not None and difference.low > 0:
        return "raises"
    return "lowers" if difference.high is not None and difference.high < 0 else "no measurable effect"
