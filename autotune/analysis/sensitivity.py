"""Says what each knob does: its effect on speed and quality, its interactions, and the speed at each token count.

Where both sides of a change were booted, its effect is the estimate that the ranking shows. Elsewhere it comes from a
regression over all trials, as an average over the settings in which the change ran. The search's model of drafting
only predicts token counts on which the boots have no bearing, and those are marked as predicted.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.compared import by_knobs
from autotune.analysis.conclusions import can_conclude
from autotune.analysis.contrasts import Change, Contrasts, independent_pairs, unshrunk
from autotune.analysis.findings import NOTICED, Effect, Findings, Reading, Sensitivity, TokenCurve, TokenPoint
from autotune.analysis.unverified import beyond_probabilities
from autotune.cells import joined
from autotune.models import priors
from autotune.models.figures import grouped, settings_key
from autotune.models.fits import observations, quality_observations
from autotune.models.interval import Interval
from autotune.models.priors import Prior
from autotune.models.quality import paired
from autotune.models.regression import Shape
from autotune.models.threads import on_one_thread
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Study, Trial
from autotune.space import METHOD, RECIPE, TOKENS, Knob, Settings, Value, changes, holds, key_of, same, spell

Contexts = Callable[[Contrasts, Change], Sequence[Settings]]
Question = Callable[[Contrasts], Interval | None]


@on_one_thread
def sensitivity(study: Study, findings: Findings) -> Sensitivity:
    """Work out every knob's effects. Speed is a ratio, and quality is in points gained."""
    if not can_conclude(study):
        untested = [change for knob in study.space.knobs for change in _changes_of(knob, study, ())]
        return Sensitivity(
            tuple(Effect(c.values, c.instead_of, None, None, "not tested", "not tested", 0) for c in untested)
        )
    winner = findings.verdict.settings if findings.verdict else study.baseline
    if study.is_comparison:  # what a whole recipe does is in the ranking
        if not (knobs := by_knobs(study)):
            return Sensitivity()
        table = _EffectTable(knobs, study.recipe_knobs[str(winner[RECIPE])], ())
        return Sensitivity(table.effects(table.single_changes(), Contrasts.contexts, knobs.baseline))
    table = _EffectTable(study, winner, [avoid.values for avoid in findings.avoid if avoid.harm == "crashed"])
    singles, winning = table.single_changes(), _winning_changes(winner, study)
    return Sensitivity(
        effects=table.effects(singles, Contrasts.contexts, study.baseline),
        interactions=table.interactions(singles),
        # A winner's only change is among the effects already.
        contributions=table.effects(winning, lambda *_: [winner], None) if len(winning) > 1 else (),
        curves=tuple(table.curves()),
    )


def _changes_of(knob: Knob, study: Study, ran: Sequence[Trial]) -> list[Change]:
    """Set each value against the baseline's, or on a branch that the baseline is not on, against the first that ran."""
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
    """List the winner's changes. A new method and the knobs that come with it are one change."""
    changed = changes(study.baseline, winner)
    parents = {knob.name: knob.when[0] for knob in study.space.knobs if knob.when and knob.when[0] in changed}
    families = grouped((name for name in winner if name in changed or name in parents), lambda n: parents.get(n, n))
    return [
        Change({name: winner[name] for name in names}, {head: study.baseline[head]})
        for head, names in families.items()
        if head in study.baseline
    ]


class _EffectTable:
    """Answers questions about changes, for each figure that an owner notices and for quality."""

    def __init__(self, study: Study, winner: Settings, crashes: Sequence[Settings]) -> None:
        self._assessment = assessment = Assessment(study)
        self._study, self._encoding, self._timing = assessment.study, assessment.evidence.encoding, assessment.timing
        self._winner, self._crashes = winner, crashes
        self.ran = [trial for trial in self._study.trials if trial.outcome in ("measured", "damaged")]
        self._booted = grouped(self._timing.trials, settings_key)
        self._booted = grouped(self._timing.uncached, settings_key) | self._booted
        self._regressions = {name: self._regressions_of(name) for name in dict.fromkeys((*NOTICED, self._timing.lead))}
        self._quality = list(self._quality_regression())

    def single_changes(self) -> list[Change]:
        """List every value of the space, and those beyond it that ran."""
        listed = [c.values for knob in self._study.space.knobs for c in _changes_of(knob, self._study, self.ran)]
        beyond = [{knob.name: value} for knob in self._study.space.knobs for value in knob.beyond]

        def is_shown(change: Change) -> bool:
            has_run = any(holds(trial.settings, change.values) for trial in self.ran)
            return has_run or change.values in listed or not any(holds(change.values, part) for part in beyond)

        return [c for knob in self._encoding.knobs for c in _changes_of(knob, self._study, self.ran) if is_shown(c)]

    # ---- Regressions

    def _regressions_of(self, objective: Objective, shapes: Sequence[Shape] = ()) -> list[Contrasts]:
        """Fit the sound trials, and then all. Garbage decodes at any speed, so the second only fills gaps."""
        estimates = self._timing.estimates()
        table = estimates.table(objective)
        sound = self._timing.timed(table.trials)
        damaged = [trial for trial in table.trials if trial.outcome == "damaged"]
        # Started too low, the fit takes a noisy host's scatter for interactions.
        prior = replace(priors.TABLE, noise=max(priors.TABLE.noise, math.sqrt(estimates.noise(objective).variance)))
        found = []
        for trials in filter(None, (sound, damaged and sound + damaged)):
            places = table.places(trials)
            # Boots of one settings share their sample of text, so repeats do not reduce that error.
            boots = [len(self._booted.get(settings_key(trial), [trial])) for trial in trials]
            variances = table.own_variances(places) * boots
            seen = observations(self._encoding, trials, table.logs[places].tolist(), variances.tolist())
            fit = unshrunk(self._encoding, seen, prior, shapes)
            found.append(Contrasts(self._study, fit, trials, self._can_boot, noise_known=False))
        return found

    @cached_property
    def _predictions(self) -> Contrasts:
        """The deciding objective's regression, with token counts that follow the search's model of drafting."""
        estimates, measure = self._timing.estimates(), OBJECTIVES[self._timing.lead]
        decode_share = -estimates.turn_gains(measure)[2][0] if measure.of_turn else float(measure.follows_decode)
        return self._regressions_of(self._timing.lead, self._timing.turns.shapes(decode_share))[0]

    def _quality_regression(self) -> Iterator[Contrasts]:
        scoring = self._assessment.scoring
        scored = [(c, pair) for c in self._assessment.evidence.candidates.values() if (pair := scoring.pair(c))]
        if not scored:
            return
        standard = [candidate for candidate, _ in scored].index(scoring.standard)
        seen = quality_observations(self._encoding, [(c.settings, pair) for c, pair in scored], standard)
        unit = max(scoring.max_loss, priors.LEAST_QUALITY_UNIT)
        typical = math.sqrt(unit * max(unit, float(np.ptp(seen.values))))
        fit = unshrunk(self._encoding, seen, Prior(effect=typical, noise=priors.QUALITY_NOISE_SHARE * unit))
        yield Contrasts(self._study, fit, (t for t in self.ran if t.items), self._can_boot, noise_known=True)

    def _can_boot(self, settings: Settings) -> bool:
        is_allowed = key_of(settings) in self._assessment.evidence.candidates or self._study.space.allows(settings)
        return is_allowed and not any(holds(settings, part) for part in self._crashes)

    def _regressed(self, question: Question) -> tuple[dict[Objective, Interval], Interval | None]:
        """Return the regressions' answers to a question: the gain in each figure, and the points of quality."""
        logs = {name: next(filter(None, map(question, fits)), None) for name, fits in self._regressions.items()}
        quality = next(filter(None, map(question, self._quality)), None)
        return {name: _as_ratio(log) for name, log in logs.items() if log}, quality and _on_the_scale(quality)

    # ---- Settings that were booted

    def _booted_gains(self, settings: Settings, other: Settings) -> dict[Objective, Interval]:
        ours, theirs = (self._booted.get(key_of(side), []) for side in (settings, other))
        found = {name: self._timing.estimates().gain(name, ours, theirs) for name in self._regressions}
        return {name: gain.interval() for name, gain in found.items() if gain}

    def _scored_gain(self, settings: Settings, other: Settings) -> Interval | None:
        scoring, candidates = self._assessment.scoring, self._assessment.evidence.candidates
        ours, theirs = candidates.get(key_of(settings)), candidates.get(key_of(other))
        if not ours or not theirs or not scoring.is_scored(ours) or not scoring.is_scored(theirs):
            return None
        pair = paired(scoring.scores(ours), scoring.scores(theirs))
        if not pair or pair.loss.low is None or pair.loss.high is None:
            return None
        return Interval(-pair.loss.estimate, -pair.loss.high, -pair.loss.low)

    def _sole_example(self, change: Change, start: Settings | None) -> Settings | None:
        """Return the booted settings that are `start` with this change alone: the winner, or else the only such."""
        if start is None:
            return self._winner
        booted = (trials[0].settings for trials in self._booted.values())
        examples = [one for one in booted if holds(one, change.values) and change.undone(one, self._study) == start]
        return self._winner if self._winner in examples else examples[0] if len(examples) == 1 else None

    # ---- Effects

    def effects(self, singles: Sequence[Change], contexts: Contexts, start: Settings | None) -> tuple[Effect, ...]:
        """Return one effect for each change, and then one for each group of changes that only ever came together.

        The changes are made to `start`, or if that is None, they are the winner's own.
        """
        effects = [self._effect(change, contexts, start) for change in singles]
        untimed = [change for change, effect in zip(singles, effects, strict=True) if not effect.speed]
        unscored = [change for change, effect in zip(singles, effects, strict=True) if not effect.quality]
        groups = _inseparable(untimed, self._regressions["speed"], contexts)
        groups += _inseparable(unscored, self._quality, contexts)
        joint = (self._effect(group, contexts, start) for group in {key_of(g.values): g for g in groups}.values())
        found = (*effects, *(effect for effect in joint if effect.speed or effect.quality))
        return tuple(map(self._without_blind_figures, found))

    def _without_blind_figures(self, effect: Effect) -> Effect:
        """Leave out token probabilities that show nothing, where they could not have shown what the change does."""
        if not all(map(beyond_probabilities, effect.values)):
            return effect
        if _reading(effect.divergence, 0) != "raises":
            effect = replace(effect, divergence=None)
        is_blind = self._assessment.scoring.suite.geometric and effect.quality_reading == "no measurable effect"
        return replace(effect, quality=None, quality_reading="not tested") if is_blind else effect

    def _effect(self, change: Change, contexts: Contexts, start: Settings | None) -> Effect:
        gains, quality = self._regressed(lambda contrasts: contrasts.effect(change, contexts(contrasts, change)))
        divergences = self._assessment.scoring.divergences
        divergence = divergences.effect(change.values, change.instead_of) if divergences else None
        if example := self._sole_example(change, start):
            undone = change.undone(example, self._study)
            gains |= self._booted_gains(example, undone)
            quality = self._scored_gain(example, undone) or quality
            if example is self._winner:  # a method's figure is then that of the winner's token count
                change = replace(change, values={**change.values, **changes(undone, example)})
        return replace(self._described(change, gains, quality), divergence=divergence)

    def _described(self, change: Change, gains: dict[Objective, Interval], quality: Interval | None) -> Effect:
        speed, lead = gains.get("speed"), gains.get(self._timing.lead)
        return Effect(
            change.values,
            change.instead_of,
            speed,
            quality,
            _reading(speed, 1),
            _reading(quality, 0),
            trials=sum(holds(trial.settings, change.values) for trial in self.ran),
            speedup=lead,
            speedup_reading=_reading(lead, 1),
            gains={name: gain for name, gain in gains.items() if name in NOTICED},
        )

    def interactions(self, singles: Sequence[Change]) -> tuple[Effect, ...]:
        """Return the interactions that matter, the largest first."""
        tried = [change for change in singles if any(holds(trial.settings, change.values) for trial in self.ran)]
        found = (self._interaction(*pair) for pair in independent_pairs(tried))
        return tuple(sorted((effect for effect in found if self._size(effect) >= 1), key=self._size, reverse=True))

    def _interaction(self, one: Change, other: Change) -> Effect:
        gains, quality = self._regressed(lambda contrasts: contrasts.interaction(one, other))
        return self._described(Change.joint([one, other]), gains, quality)

    def _size(self, effect: Effect) -> float:
        """Return the least that its intervals allow, in units of the least that matters."""
        points = max(self._study.max_loss * criteria.LEAST_INTERACTION_LOSS, 0.01)
        return max(_distance(effect.speedup, 1) / criteria.LEAST_INTERACTION, _distance(effect.quality, 0) / points)

    def curves(self) -> Iterator[TokenCurve]:
        """Yield a curve for each method that was measured."""
        for knob in self._study.space.knobs:
            trials = [trial for trial in self._timing.trials if knob.name == TOKENS and knob.active(trial.settings)]
            values = {*knob.values, *(trial.settings.get(TOKENS) for trial in trials)}
            counts = sorted(value for value in values if type(value) is int)
            if trials and len(counts) > 1:
                method: Value = {**self._study.fixed, **trials[0].settings}.get(METHOD, "speculation")
                points = tuple(self._point(knob, count, trials) for count in counts)
                pooled = joined([trial.speeds[0] for trial in trials])
                yield TokenCurve(spell(method), points, pooled.acceptance, pooled.drafted_tokens or 0)

    def _point(self, knob: Knob, count: int, trials: Sequence[Trial]) -> TokenPoint:
        baseline, knobs, lead = self._study.baseline, self._study.space.knobs, self._timing.lead
        family = {n for k in knobs if k.when and knob.when and k.when[0] == knob.when[0] for n in (k.name, k.when[0])}
        settings = {
            **{name: value for name, value in baseline.items() if name not in family},
            **{name: value for name, value in trials[0].settings.items() if name in family},
            TOKENS: count,
        }
        booted = self._assessment.evidence.candidates.get(key_of(settings))
        if booted and (speedup := self._assessment.speedup(booted)):
            return TokenPoint(count, speedup, measured=True)
        is_measured = self._regressions[lead][0].can_tell_apart(settings, baseline)
        regression = self._regressions[lead][0] if is_measured else self._predictions
        return TokenPoint(count, _as_ratio(regression.contrast([(1, settings), (-1, baseline)])), is_measured)


def _inseparable(unanswered: Sequence[Change], pool: Sequence[Contrasts], contexts: Contexts) -> list[Change]:
    """Join the changes that ran in exactly the same settings."""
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
