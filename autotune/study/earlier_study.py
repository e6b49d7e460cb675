"""A study that begins with what an earlier one learned."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from autotune.analysis.lessons import lessons_from
from autotune.errors import InputError
from autotune.records import Study
from autotune.search.earlier import fitted
from autotune.space import changes, describe, key_of, spell
from autotune.store import find_study
from autotune.study.options import Options
from autotune.study.setup import settings_for_try


def earlier_study(options: Options) -> Study | None:
    """Load the study that `from` names, if it is given."""
    if options.from_study is None:
        return None
    try:
        earlier = _find(options.from_study, options.storage)
    except InputError as error:
        raise InputError(f"from: {error}") from None
    if earlier.is_comparison:
        raise InputError(
            f"from: {earlier.name} compared whole recipes, so it says nothing of knobs. Name a tuning study."
        )
    if earlier.reference is None:
        raise InputError(f"from: {earlier.name} has not measured its recipe, so it has learned nothing. Leave it out.")
    return earlier


def succeeding(study: Study, earlier: Study | None) -> Study:
    """Return `study` with the earlier one's lessons. A winner that was the owner's own idea is tried again as one."""
    if earlier is None:
        return study
    study = replace(study, lessons=(lessons := lessons_from(earlier)))
    winner = lessons.favourites[0] if lessons.favourites else earlier.baseline
    if key_of(winner) not in map(key_of, earlier.tries) or key_of(fitted(study, winner) or {}) == key_of(winner):
        return study
    idea = changes(earlier.baseline, winner)
    try:
        settings = settings_for_try(study, {knob: spell(value) for knob, value in idea.items()})
    except InputError as error:
        note = f"The winner of {earlier.name}, {describe(idea)}, cannot be set on this recipe: {error}"
        return replace(study, notes=(*study.notes, note))
    return study if key_of(settings) == key_of(study.baseline) else replace(study, tries=(*study.tries, settings))


def _find(name: str, storage: str | None) -> Study:
    """Look in the new study's database, or else wherever the home folder knows it to be."""
    if storage:
        with suppress(InputError):
            return find_study(name, storage).load()
    return find_study(name).load()
