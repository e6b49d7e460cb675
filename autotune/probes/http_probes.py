"""Every probe of one running server, behind the study's `Probes` seam."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.probes import soak, speed, workloads
from autotune.probes.checks import Checker, makes_tool_calls
from autotune.probes.client import Client, run
from autotune.probes.suites import fidelity, own_suite
from autotune.probes.target import Target
from autotune.records import Check, Item, Objective, ProbeOptions, Speed, Suite

_SPEED_S, _SWEEP_CELL_S, _QUICK_CELL_S = 110.0, 60.0, 3.0
_SOAK_STREAMS = 4
_NO_SUITE_FITS = (
    "The server makes no tool calls and gives no logprobs, so only the checks looked for damage. "
    "To score its answers, give prompts and expected answers of your own with --quality FILE.jsonl."
)


class HttpProbes:
    """`has_draft_model` is None where nobody knows. `nonce` sets prompts apart on a server that has seen them."""

    def __init__(
        self,
        url: str,
        options: ProbeOptions,
        *,
        objectives: Sequence[Objective] = ("speed", "quality"),
        api_key: str | None = None,
        model: str | None = None,
        engine: str = "",
        has_draft_model: bool | None = False,
        reference: Sequence[Item] = (),
        reference_checks: Sequence[Check] = (),
        context_tokens: int | None = None,
        transcripts: Path | None = None,
        scrub: Callable[[str], str] = str,
        nonce: str = "",
    ) -> None:
        root = url.rstrip("/").removesuffix("/v1")
        self._client = Client(root, api_key=api_key, model=model, stall_timeout_s=options.stall_timeout_s)
        self._client.salt = nonce or None
        self._target = Target(self._client, quick=options.quick, context_tokens=context_tokens, nonce=nonce)
        self._options, self._engine, self._has_draft_model = options, engine, has_draft_model
        self._reference = {item.name: item for item in reversed(reference)}
        self._reference_checks = reference_checks
        self._reference_tops = next((check.logprobs for check in reference_checks if check.logprobs), ())
        self._transcripts, self._scrub = transcripts, scrub
        self._cells = [
            cell for workload in options.workloads for cell in workloads.cells(workload, quick=options.quick)
        ]
        first = self._cells[0]
        alike = [cell for cell in self._cells if cell.workload is first.workload and cell.depth == first.depth]
        busiest = max(alike, key=lambda cell: cell.concurrency)
        self._needed = [first, busiest] if "throughput" in objectives and busiest is not first else [first]
        self._sent: set[str] = set()

    def __enter__(self) -> HttpProbes:
        return self

    def __exit__(self, *_: object) -> None:
        """No connection outlives its request, so there is nothing to close."""

    def speed(self, *, within_s: float) -> tuple[Speed, ...]:
        return self._measure(self._needed, _SPEED_S / len(self._needed), within_s)

    def sweep(self, *, within_s: float) -> tuple[Speed, ...]:
        def wanted(cell: workloads.Cell) -> bool:
            """A depth that nobody asked for is passed over in silence where it does not fit."""
            return bool(cell.workload.depth) or not cell.depth or cell.depth + 2560 <= self._target.context()

        rest = [cell for cell in self._cells if cell not in self._needed and wanted(cell)]
        return self._measure(rest, _SWEEP_CELL_S, within_s)

    def _measure(self, cells: Sequence[workloads.Cell], each_s: float, within_s: float) -> tuple[Speed, ...]:
        end, found = time.monotonic() + within_s, []
        for done, cell in enumerate(cells):
            left_s, waiting = max(0.0, end - time.monotonic()), len(cells) - done
            aim_s = min(_QUICK_CELL_S if self._options.quick else each_s, left_s / waiting)
            cap_s = 2 * left_s / (waiting + 1)  # more than its share, and all that is left for the last
            verbatim = cell.workload.name not in self._sent
            self._sent.add(cell.workload.name)
            result = run(speed.measure(self._target, cell, aim_s=aim_s, within_s=cap_s, verbatim=verbatim))
            found.append(replace(result, errors=tuple(map(self._scrub, result.errors))))
        return tuple(found)

    def checks(self) -> tuple[Check, ...]:
        run(self._target.connect())
        found = run(
            self._target.fitted(
                lambda: Checker(
                    self._target, has_draft_model=self._has_draft_model, reference=self._reference_checks
                ).run()
            )
        )
        if self._suite_name(found) != fidelity.NAME and not any(item.logprobs for item in self._reference.values()):
            found.append(run(fidelity.reading(self._client, self._reference_tops)))
        return tuple(replace(c, detail=self._scrub(c.detail), reply=c.reply and self._scrub(c.reply)) for c in found)

    def _suite_name(self, checks: Sequence[Check]) -> str:
        if self._options.quality != "auto":
            return self._options.quality
        return "tools" if makes_tool_calls(checks) else fidelity.NAME

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        name, options = self._suite_name(checks), self._options
        if options.own_items:
            return own_suite.suite(name, options.own_items)
        if name == "tools":
            from autotune.probes.suites import tools

            return tools.suite(quick=options.quick)
        if name != fidelity.NAME:
            return Suite("none", (), blind_spot="No suite ran, so only the checks looked for damage.")
        run(self._target.connect())
        # Speculation may be what hides the logprobs, and a plain reference would then have them.
        if options.quality == "auto" and not self._has_draft_model and not run(fidelity.has_logprobs(self._client)):
            return Suite("none", (), blind_spot=_NO_SUITE_FITS)
        return fidelity.suite(quick=options.quick)

    def item(self, suite: Suite, name: str) -> Item:
        run(self._target.connect())
        if self._options.own_items:
            question = own_suite.by_name(self._options.own_items)[name]
            item, transcript = run(own_suite.item(self._target, name, question))
        elif suite.name == fidelity.NAME:
            return run(fidelity.item(self._client, name, self._reference.get(name), quick=self._options.quick))
        else:
            from autotune.probes.suites import tools

            item, transcript = run(tools.item(self._target, name, self._engine))
        self._keep(name, transcript)
        return replace(item, detail=self._scrub(item.detail))

    def _keep(self, name: str, transcript: str) -> None:
        if self._transcripts:
            self._transcripts.mkdir(parents=True, exist_ok=True)
            stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
            with (self._transcripts / f"{stem}.txt").open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{self._scrub(transcript)}\n\n")

    def soak(self, *, within_s: float) -> None:
        streams = max(_SOAK_STREAMS, *(cell.concurrency for cell in self._cells))
        run(soak.soak(self._target, streams=streams, within_s=within_s))
