"""Rules for requests that wait: for room in the KV pool, or for a seat."""

from __future__ import annotations

from autotune.diagnosis.evidence import Evidence
from autotune.engines import Counters
from autotune.engines.named import KV_DTYPE
from autotune.records import Finding
from autotune.space import Settings

_PREEMPTED_SHARE = 0.01  # of all requests; fewer are one old burst in a long life
_FULL = 0.9  # of the KV pool
_WAITED_SHARE, _WAITED_S = 1 / 3, 0.5  # of the mean request
_MANY_SEATS = 32  # with more than these, requests that once waited were more likely behind long prompts
_FEWEST_SEATS = 4
_POOL_FLAGS = {"vllm": "--gpu-memory-utilization or --kv-cache-memory-bytes", "sglang": "--mem-fraction-static"}


def preemptions(evidence: Evidence) -> Finding | None:
    """Source: vLLM's pre-emption counter and SGLang's count of retracted requests."""
    count, requests = evidence.totals.preemptions, evidence.totals.requests
    if not count or count < _PREEMPTED_SHARE * (requests or 0):
        return None
    among = f" in {requests:,} requests" if requests else ""
    times = "once" if count == 1 else f"{count:,} times"
    text = f"{_pool(evidence)} ran out {times}{among}, so a request was pre-empted and its work done again."
    return _larger_pool("preemptions", text, evidence)


def kv_pool_full(evidence: Evidence) -> Finding | None:
    """Source: the engines' gauges of waiting requests and of the pool's use."""
    now = evidence.totals
    if not _has_a_queue(evidence) or not _is_full(evidence) or preemptions(evidence):
        return None
    text = f"{_pool(evidence)} is {now.kv_usage:.0%} full with {now.running} running, and {now.waiting} waiting for it."
    return _larger_pool("kv_pool_full", text, evidence)


def queueing(evidence: Evidence) -> Finding | None:
    """Source: the engines' gauges of waiting requests, and their totals of the time spent in the queue."""
    now, seats = evidence.totals, evidence.seats
    limit = f"The server runs at most {seats} at once" if seats else "The server runs too few at once"
    if evidence.streams:
        wanted = evidence.streams[0]
        text = seats and seats < wanted and f"The workload sends {wanted} requests at once."
    elif _waits_for_seats(evidence):
        wanted = (now.running or 0) + (now.waiting or 0)
        room = "" if now.kv_usage is None else f", with the KV pool {now.kv_usage:.0%} full"
        text = f"Requests are waiting: {now.waiting} behind {now.running} running{room}."
    elif seats and seats <= _MANY_SEATS and has_waited_long(now) and not preemptions(evidence):
        wanted = 2 * seats
        text = f"Since its start, {now.requests:,} requests spent {now.queue_s:,} of their {now.request_s:,} s waiting."
    else:
        return None
    return _more_seats(evidence, f"{text} {limit}.", wanted) if text else None


def has_waited_long(totals: Counters) -> bool:
    """Tell whether the requests since the server's start spent much of their time in its queue."""
    if not totals.requests or not totals.queue_s or not totals.request_s:
        return False
    return totals.queue_s >= max(_WAITED_SHARE * totals.request_s, _WAITED_S * totals.requests)


def _has_a_queue(evidence: Evidence) -> bool:
    """Tell whether requests waited at every reading. Any request waits for a moment."""
    return bool(evidence.load) and all(counters.waiting for counters in evidence.load)


def _is_full(evidence: Evidence) -> bool:
    return (evidence.totals.kv_usage or 0) >= _FULL


def _waits_for_seats(evidence: Evidence) -> bool:
    if not _has_a_queue(evidence) or _is_full(evidence):
        return False
    running = [counters.running or 0 for counters in evidence.load]
    if evidence.seats:
        return max(running) >= evidence.seats
    # Behind long prompts the number that run keeps growing, and in a pool that is half full the next may not fit.
    return running[0] == max(running) and (evidence.totals.kv_usage or 0) < 1 / 2 and not preemptions(evidence)


def _more_seats(evidence: Evidence, text: str, wanted: int) -> Finding:
    seats = max(_FEWEST_SEATS, 1 << (wanted - 1).bit_length())
    if evidence.engine.name == "llama_cpp":
        fix = f"Start it with --parallel {seats} --kv-unified, so that the slots share the context."
        return Finding("queueing", text, fix, {"--parallel": seats, "--kv-unified": True})
    flag = evidence.engine.batching and evidence.engine.batching.sequences_flag
    return Finding("queueing", text, f"Raise {flag or 'that limit'} to {seats}.", {flag: seats} if flag else None)


def _pool(evidence: Evidence) -> str:
    tokens = evidence.boot.kv_capacity_tokens
    return f"The KV pool of {tokens:,} tokens" if tokens else "The KV pool"


def _larger_pool(cause: str, text: str, evidence: Evidence) -> Finding:
    """The memory share is never the knob to set, since too high a share freezes a Spark."""
    fix = f"Run fewer requests at once, or raise {_POOL_FLAGS.get(evidence.engine.name, 'its size')} if memory is free."
    smaller: Settings | None = None
    if evidence.engine.name in _POOL_FLAGS and not evidence.has_quantised_kv:
        fix, smaller = f"{fix} --kv-cache-dtype fp8_e4m3 holds twice the tokens.", {KV_DTYPE: "fp8_e4m3"}
    return Finding(cause, text, fix, smaller)
