"""Decides which boots use the image's fast weight loader, and when a crash is the loader's."""

from __future__ import annotations

from autotune.models.figures import settings_key
from autotune.records import Purpose, Study, Trial
from autotune.space import DRAFTER, Settings, Value

# The baseline and the winner boot as their owner will boot them.
_HURRIED: tuple[Purpose, ...] = ("search", "reference", "repeat")


def uses_fast_loader(study: Study, purpose: Purpose) -> bool:
    """Tell whether to use it. After a crash it is left out, unless those settings crash without it too."""
    suspected = {settings_key(trial) for trial in study.trials if trial.failure and trial.failure.kind == "loader"}
    crashed = {settings_key(trial) for trial in study.trials if trial.outcome == "crashed" and trial.stage == "boot"}
    return study.has_fast_loader and purpose in _HURRIED and suspected <= crashed


def may_be_loaders_fault(study: Study, crashed: Trial) -> bool:
    """Tell whether a trial crashed while booting with the fast loader, which has not yet loaded these weights."""
    if not crashed.fast_loader or crashed.stage != "boot":
        return False
    loaded = [_weights(trial.settings) for trial in study.trials if trial.fast_loader and trial.boot]
    return _weights(crashed.settings) not in loaded


def _weights(settings: Settings) -> tuple[Value, ...]:
    return settings.get("model"), settings.get(DRAFTER), settings.get("image")
