"""A study that begins with what an earlier one learned."""

from __future__ import annotations

from contextlib import suppress

from autotune.analysis.lessons import lessons_from
from autotune.errors import InputError
from autotune.records import Lessons, Study
from autotune.store import find_study
from autotune.study.options import Options


def lessons_for(options: Options) -> Lessons | None:
    """Those of the study that `from` names, if it is given."""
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
    return lessons_from(earlier)


def _find(name: str, storage: str | None) -> Study:
    """In the new study's database, or else wherever the home folder knows it to be."""
    if storage:
        with suppress(InputError):
            return find_study(name, storage).load()
    return find_study(name).load()
