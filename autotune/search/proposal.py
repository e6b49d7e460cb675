"""What a host can be told to do."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.records import Purpose
from autotune.space import Settings


@dataclass(frozen=True)
class Proposal:
    """What to boot next, and why."""

    settings: Settings
    purpose: Purpose


@dataclass(frozen=True)
class Ask:
    """Boot new settings, which the study's sampler is to choose."""


@dataclass(frozen=True)
class Wait:
    """There is nothing to do until trials in flight on other hosts end."""
