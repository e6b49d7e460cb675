"""The engines' Prometheus pages."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass

_SAMPLE = re.compile(r'([A-Za-z_:][\w:]*)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?[ \t]+(\S+)')
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')

_SGLANG_COUNTERS = ("prompt_tokens", "cached_tokens", "num_retracted_requests")


@dataclass(frozen=True)
class Counters:
    """Totals since boot, so take differences. None where the server gives no such figure."""

    drafts: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_by_position: tuple[int, ...] | None = None  # drafts accepted at least as far as each position
    cache_queries: int | None = None  # in tokens
    cache_hits: int | None = None
    preemptions: int | None = None  # requests that were put back in the queue because the KV pool was full
    requests: int | None = None  # that have ended
    failed_requests: int | None = None  # by an error of the server
    request_s: int | None = None  # from arrival to end, of all requests together
    queue_s: int | None = None  # the part of that for which they waited to begin
    # The rest are gauges, which are read as they stand.
    running: int | None = None  # requests
    waiting: int | None = None
    kv_usage: float | None = None  # the share of the KV pool that is in use, 0 to 1
    # SGLang's cover a recent window.
    accept_length: float | None = None
    accept_rate: float | None = None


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

    def _series(self, names: tuple[str, ...]) -> list[tuple[dict[str, str], float]]:
        """Return the samples of the first name that the page has. Engines name one figure differently."""
        return next((self._samples[name] for name in names if self._samples[name]), [])

    def total(self, *names: str, **having: str) -> int | None:
        values = [value for labels, value in self._series(names) if having.items() <= labels.items()]
        return round(sum(values)) if values else None

    def gauge(self, *names: str) -> float | None:
        return max((value for _, value in self._series(names)), default=None)

    def labels(self, name: str) -> dict[str, str]:
        return next((labels for labels, _ in self._samples[name]), {})

    def by_position(self, name: str) -> tuple[int, ...] | None:
        totals: dict[int, float] = defaultdict(float)
        for labels, value in self._samples[name]:
            if labels.get("position", "").isdecimal():
                totals[int(labels["position"])] += value
        return tuple(round(totals[position]) for position in sorted(totals)) or None


def read_counters(metrics_text: str) -> Counters:
    """Read the figures on speculation, the prefix cache and the queue from the `/metrics` page of any engine."""
    page = Metrics(metrics_text)
    queries, hits = page.total("prefix_cache_queries"), page.total("prefix_cache_hits")
    preemptions = page.total("num_preemptions")
    if page.gauge("max_total_num_tokens", "num_running_reqs") is not None:  # SGLang lists no counter that is still 0
        queries, hits, preemptions = (page.total(name) or 0 for name in _SGLANG_COUNTERS)
    accept_length = page.gauge("spec_accept_length") or None  # 0 for the first 40 steps, and without speculation
    return Counters(
        drafts=page.total("spec_decode_num_drafts"),
        drafted_tokens=page.total("spec_decode_num_draft_tokens"),
        accepted_tokens=_accepted_tokens(page),
        accepted_by_position=page.by_position("spec_decode_num_accepted_tokens_per_pos"),
        cache_queries=queries,
        cache_hits=hits,
        preemptions=preemptions,
        requests=page.total("e2e_request_latency_seconds_count", "request_success"),
        failed_requests=page.total("request_success", finished_reason="error"),
        request_s=page.total("e2e_request_latency_seconds_sum"),
        queue_s=page.total("request_queue_time_seconds_sum", "queue_time_seconds_sum"),
        running=page.total("num_requests_running", "num_running_reqs", "requests_processing"),
        waiting=page.total("num_requests_waiting", "num_queue_reqs", "requests_deferred"),
        kv_usage=page.gauge("kv_cache_usage_perc", "token_usage"),
        accept_length=accept_length,
        accept_rate=accept_length and page.gauge("spec_accept_rate"),
    )


def _accepted_tokens(page: Metrics) -> int | None:
    """Return the drafted tokens that were accepted.

    SGLang counts steps instead. A request's prefill and each verification write one token, and the rest are drafts.
    """
    steps, requests, tokens = map(page.total, ("spec_verify_calls", "num_requests", "generation_tokens"))
    if steps is None or requests is None or tokens is None:
        return page.total("spec_decode_num_accepted_tokens")
    return tokens - steps - requests
