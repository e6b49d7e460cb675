"""What `autotune probe` found on one running server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autotune.cells import describe_errors
from autotune.quality.suites import scorecard
from autotune.records import Speed
from autotune.report import amounts, wording
from autotune.report.blocks import Block, Bullets, Code, Facts, Section, Table, Text
from autotune.report.sections.failures import broken_replies, failed_check
from autotune.report.sections.quality import grade
from autotune.report.sections.speed import accepted_share, measured_cells, times
from autotune.speed.figures import arena_table, latency_percentiles, ttft_percentiles

if TYPE_CHECKING:
    from autotune.probe_result import ProbeResult

_RESULTS = {True: "passed", False: "FAILED", None: "does not apply"}
_MOST_FAILED_ITEMS = 10  # the JSON has them all


def sections(result: ProbeResult) -> Iterator[Section]:
    written = {
        "Speed": _speed(result),
        "Arena": [Code(table, "markdown")] if (table := arena_table(result.speeds, result.model)) else [],
        "Checks": _checks(result),
        "Quality": _quality(result),
        "Notes": [Bullets(result.notes)] if result.notes else [],
    }
    for title, blocks in written.items():
        if kept := list(blocks):
            yield Section(title, kept)


def _speed(result: ProbeResult) -> Iterator[Block]:
    if not (speeds := result.speeds):
        return
    deep = any(speed.depth for speed in speeds)
    places = [
        {"Workload": speed.workload, "Streams": str(speed.concurrency), "Depth": str(speed.depth) if deep else ""}
        for speed in speeds
    ]
    rates = [{**measured_cells(speed), "Cache hits": wording.share(speed.cache_hit_rate)} for speed in speeds]
    waits = [
        {
            amounts.heading("ttft"): times(ttft_percentiles(speed)),
            amounts.heading("latency"): times(latency_percentiles(speed)),
        }
        for speed in speeds
    ]
    if any(speed.samples for speed in speeds):
        yield Text("Decode is of one stream, and throughput of all together.", "quiet")
        yield Table([place | row for place, row in zip(places, rates, strict=True)], prose=("Workload",))
        yield Text("Percentiles: p50 / p90 / p99.", "quiet")
        yield Table([place | row for place, row in zip(places, waits, strict=True)], prose=("Workload",))
    else:
        yield Text("Not measured.")
    if remarks := [remark for speed in speeds for remark in _remarks(speed)]:
        yield Bullets(remarks)
    yield from broken_replies(speeds)


def _remarks(speed: Speed) -> Iterator[str]:
    where = wording.conditions(speed.workload, speed.concurrency, speed.depth)
    if (accepted := accepted_share([speed])) is not None:
        positions = f"; by position {', '.join(map(wording.share, speed.acceptance))}" if speed.acceptance else ""
        yield f"{where}: {wording.share(accepted)} of {speed.drafted_tokens:,} drafted tokens accepted{positions}"
    yield from (f"{where}: {error}" for error in describe_errors(speed))


def _checks(result: ProbeResult) -> Iterator[Block]:
    if result.checks:
        yield Facts({check.name: _RESULTS[check.passed] for check in result.checks})
    for check in result.checks:
        if check.passed is False:
            yield from failed_check(check)


def _quality(result: ProbeResult) -> Iterator[Block]:
    if result.quality is None:
        yield Text("Not measured.")
        return
    graded = [(grade(item.score), item) for item in result.items if item.score is not None]
    grades = Counter(name for name, _ in graded)
    yield Facts(
        {
            "Score": f"{wording.figure(result.quality)} of 100 on {result.suite.name}",
            "Items": ", ".join(f"{grades[name]} {name}" for name in ("pass", "partial", "fail")),
            "Median turn": amounts.time(scorecard.median_turn_ms(result.items)),
            "Responsiveness": wording.whole(scorecard.responsiveness(result.items)),
            "Deployability": wording.whole(scorecard.deployability(result.items)),
        }
    )
    critical = result.suite.safety_critical
    failed = sorted((item for name, item in graded if name == "fail"), key=lambda item: item.name not in critical)
    rows = [
        {"Failed": item.name + " (safety)" * (item.name in critical), "Why": wording.clip(item.detail, 160)}
        for item in failed
    ]
    if rows:
        yield Table(rows, prose=("Failed", "Why"), shown=_MOST_FAILED_ITEMS)
    if result.suite.blind_spot:
        yield Text(wording.sentence(result.suite.blind_spot), "quiet")
