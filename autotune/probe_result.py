"""The result of `autotune probe`, which the probes give and the views format."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.records import Check, Item, Speed, Suite


@dataclass(frozen=True)
class ProbeResult:
    """What `autotune probe` found. `quality` is None where no item was scored, and `notes` then say why."""

    model: str
    speeds: tuple[Speed, ...]
    checks: tuple[Check, ...]
    suite: Suite
    items: tuple[Item, ...]
    quality: float | None
    notes: tuple[str, ...] = ()
