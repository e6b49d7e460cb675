"""The engines' Prometheus pages."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass

_SAMPLE = re.compile(r'([A-Za-z_:][\w:]*)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?[ \t]+(\S+)')
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Counters:
    """Totals since boot, so take differences. None where the server gives no such figure."""

    drafts: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: tuple[int, ...] | None = None  # drafts accepted at least as far as each position
    cache_queries: int | None = None  # in tokens
    cache_hits: int | None = None
    # SGLang's gauges cover a recent window and are read as they stand.
    accept_length: float | None = None
    accept_rate: float | None = None
    cache_hit_rate: float | None = None


class Metrics:
    """One page. Series go by their name without the engine's prefix or `_total`."""

    def __init__(self, text: str) -> None:
        self._samples: dict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for match in filter(None, (_SAMPLE.match(line.strip()) for line in text.splitlines())):
            try:
                value = float(match[3])
            except ValueError:
                continue
            if math.isfinite(value):
                name = re.sub(r"^(vllm|sglang|llamacpp)[:_]|_total$", "", match[1])
                self._samples[name].append((dict(_LABEL.findall(match[2] or "")), value))

    def total(self, name: str) -> int | None:
        samples = self._samples[name]
        return round(sum(value for _, value in samples)) if samples else None

    def gauge(self, name: str) -> float | None:
        return max((value for _, value in self._samples[name]), default=None)

    def labels(self, name: str) -> dict[str, str]:
        return next((labels for labels, _ in self._samples[name]), {})

    def by_position(self, name: str) -> tuple[int, ...] | None:
        totals: dict[int, float] = defaultdict(float)
        for labels, value in self._samples[name]:
            if labels.get("position", "").isdecimal():
                totals[int(labels["position"])] += value
        return tuple(round(totals[position]) for position in sorted(totals)) or None


def read_counters(metrics_text: str) -> Counters:
    """Speculation and prefix-cache figures from the `/metrics` page of any engine."""
    page = Metrics(metrics_text)
    queries, hits = page.total("prefix_cache_queries"), page.total("prefix_cache_hits")
    if queries is None and page.total("cached_tokens") is not None:
        queries, hits = page.total("prompt_tokens"), page.total("cached_tokens")
    return Counters(
        drafts=page.total("spec_decode_num_drafts"),
        drafted_tokens=page.total("spec_decode_num_draft_tokens"),
        accepted_tokens=page.total("spec_decode_num_accepted_tokens"),
        accepted_by_position=page.by_position("spec_decode_num_accepted_tokens_per_pos"),
        cache_queries=queries,
        cache_hits=hits,
        accept_length=page.gauge("spec_accept_length"),
        accept_rate=page.gauge("spec_accept_rate"),
        cache_hit_rate=page.gauge("cache_hit_rate"),
    )
