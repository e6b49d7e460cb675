"""Decides which boots use the image's fast weight loader, and when a crash is the loader's."""

from __future__ import annotations

from autotune.models.figures import settings_key
from autotune.records import Purpose, Study, Trial
from autotune.space import DRAFTER, Settings, Value

# The baseline and the winner boot as their owner will boot them.
_HURRIED: tuple[Purpose, ...] = ("search", "reference", "repeat")


def uses_fast_loader(study: Study, purpose: Purpose) -> bool:
    """Tell whether to use it. It is dropped once it may have failed a boot, unless those settings fail anyway."""
    suspected = {settings_key(t) for t in study.trials if t.outcome == "interrupted" and may_be_loaders_fault(study, t)}
    crashed = {settings_key(trial) for trial in study.trials if trial.outcome == "crashed" and trial.stage == "boot"}
    return study.has_fast_loader and purpose in _HURRIED and suspected <= crashed


def may_be_loaders_fault(study: Study, failed: Trial) -> bool:
    """Tell whether a trial ended while booting with the fast loader, which has never loaded these weights."""
    if not failed.fast_loader or failed.stage != "boot":
        return False
    loaded = [_weights(trial.settings) for trial in study.trials if trial.fast_loader and trial.boot]
    return _weights(failed.settings) not in loaded


def _weights(settings: Settings) -> tuple[Value, ...]:
    return settings.get("model"), settings.get(DRAFTER), settings.get("image")
