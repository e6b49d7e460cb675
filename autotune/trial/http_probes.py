"""Every probe of one running server, behind the study's `Probes` seam."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from autotune.cells import Cell
from autotune.client.endpoint import Endpoint
from autotune.client.http import Client, TooLong, together
from autotune.client.suspension import run_unpaused
from autotune.quality import suites
from autotune.quality.checks import Checker, makes_tool_calls
from autotune.quality.long_context import LongContextProbe
from autotune.quality.suites import fidelity
from autotune.quality.suites.protocol import Subject, SuiteModule
from autotune.quality.token_probabilities import TokenProbabilities
from autotune.records import Check, Divergence, Item, LongContext, ProbeOptions, Speed, Suite
from autotune.speed.batches import Batches
from autotune.traffic import replay

T = TypeVar("T")

# Colours, cursor moves and titles, and then any other control character but a tab or a line's end.
_TERMINAL_CODES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\0-\x08\x0b-\x1f\x7f-\x9f]"
)
_NO_SUITE_FITS = (
    "The server makes no tool calls and gives no logprobs, so only the checks looked for damage. "
    "To score its answers, give prompts and expected answers of your own with --quality FILE.jsonl."
)


class HttpProbes:
    """Measures one boot of a server over its OpenAI-compatible API.

    `speculates` (by any method) and `has_draft_model` are None where nobody knows. The `reference` arguments are what
    the study's reference gave. `nonce` sets prompts apart on a server that may have seen them before.
    """

    def __init__(
        self,
        url: str,
        options: ProbeOptions,
        *,
        api_key: str | None = None,
        model: str | None = None,
        engine: str = "",
        has_draft_model: bool | None = False,
        speculates: bool | None = None,
        has_vision: bool = False,
        reference: Sequence[Item] = (),
        reference_divergence: Divergence | None = None,
        reference_checks: Sequence[Check] = (),
        context_tokens: int | None = None,
        transcripts: Path | None = None,
        scrub: Callable[[str], str] = str,
        nonce: str = "",
        on_streams: Callable[[int], None] = lambda _: None,
    ) -> None:
        root = url.rstrip("/").removesuffix("/v1")
        self._client = Client(root, api_key=api_key, model=model, stall_timeout_s=options.stall_timeout_s)
        self._client.salt, self._client.on_streams = nonce or None, on_streams
        self._target = Endpoint(
            self._client, quick=options.quick, context_tokens=context_tokens, nonce=nonce, speculates=speculates
        )
        self._options, self._has_draft_model, self._reference_checks = options, has_draft_model, reference_checks
        self._batches = Batches(self._target, temperature=options.temperature)
        contexts = [body["messages"] for workload in options.workloads for body in replay.contexts(workload)]
        self._probabilities = TokenProbabilities(self._target, contexts, reference_divergence)
        first_results = {item.name: item for item in reversed(reference)}
        self._subject = Subject(self._target, options, engine, self._probabilities, first_results)
        self._sends_images = has_vision or any(workload.has_images for workload in options.workloads)
        self._transcripts, self._scrub = transcripts, scrub

    def __enter__(self) -> HttpProbes:
        return self

    def __exit__(self, *_: object) -> None:
        """No connection outlives its request, so there is nothing to close."""

    @property
    def context_tokens(self) -> int:
        """The context of one stream, as far as it is known by now."""
        return self._target.context()

    def converse(self, cell: Cell, numbers: Sequence[int], *, within_s: float, uncached: bool = False) -> Speed:
        """Run these conversations at the same time, one in each stream, each from a cold cache.

        A slow server gets shorter replies. A batch that `within_s` cuts has no samples. With `uncached`, each
        request has a cache salt of its own, so that later turns get no cache hits either.
        """
        found = run_unpaused(lambda: self._batches.converse(cell, numbers, within_s, uncached=uncached))
        flaws = tuple(replace(flaw, reply=flaw.reply and self._clean(flaw.reply)) for flaw in found.flaws)
        errors = tuple(replace(error, text=self._clean(error.text)) for error in found.errors)
        return replace(found, flaws=flaws, errors=errors)

    def checks(self) -> tuple[Check, ...]:
        def check() -> Awaitable[list[Check]]:
            return Checker(
                self._target,
                has_draft_model=self._has_draft_model,
                reference=self._reference_checks,
                sends_images=self._sends_images,
            ).run()

        found = self._connected(lambda: self._target.fitted(check))
        return tuple(replace(c, detail=self._clean(c.detail), reply=c.reply and self._clean(c.reply)) for c in found)

    def long_context(self, depths: Sequence[int], *, within_s: float, may_die: bool = False) -> LongContext:
        """Test recall at each of these rising prompt lengths for which there is time, and time turns at the last.

        If the server `may_die`, losing it is recorded as a broken step, and raises nothing.
        """
        found = self._connected(
            lambda: LongContextProbe(self._target, self._options).run(depths, within_s, may_die=may_die)
        )
        return replace(found, steps=tuple(replace(step, detail=self._clean(step.detail)) for step in found.steps))

    def divergence(self, positions: int) -> Divergence | None:
        """Measure the divergence from the reference, or the reference's own noise. None without logprobs."""
        return self._connected(lambda: self._probabilities.divergence(positions))

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        name = self._options.quality
        if name == "none":
            return Suite("none", (), blind_spot="No suite ran, so only the checks looked for damage.")
        if name == "auto":
            name = "tools" if makes_tool_calls(checks) else fidelity.NAME
            # Speculation may be what hides the logprobs, and a plain reference would then have them.
            if name == fidelity.NAME and not self._has_draft_model and not self._connected(self._probabilities.methods):
                return Suite("none", (), blind_spot=_NO_SUITE_FITS)
        module = self._module(name)
        return run_unpaused(lambda: module.suite(self._subject))

    def items(self, suite: Suite, names: Sequence[str], variant: int = 0) -> list[Item]:
        """Run these items at the same time, and return their results in the same order."""
        results = self._connected(lambda: self._side_by_side(self._module(suite.name), names, variant))
        for item, transcript in results:
            self._keep(item.name, transcript)
        return [replace(item, detail=self._clean(item.detail), variant=variant) for item, _ in results]

    async def _side_by_side(self, module: SuiteModule, names: Sequence[str], variant: int) -> list[tuple[Item, str]]:
        """Run the items together, and then alone any that ran out of a context which the streams share."""
        shared = replace(self._subject, alone=len(names) == 1)

        async def attempt(name: str) -> tuple[Item, str] | None:
            try:
                return await module.item(shared, name, variant)
            except TooLong:
                return None

        results = await together(*map(attempt, names))
        return [
            result or await module.item(self._subject, name, variant)
            for name, result in zip(names, results, strict=True)
        ]

    def _module(self, name: str) -> SuiteModule:
        return suites.named(suites.OWN if self._options.own_items else name)

    def _connected(self, work: Callable[[], Awaitable[T]]) -> T:
        async def connect_first() -> T:
            await self._target.connect()
            return await work()

        return run_unpaused(connect_first)

    def _clean(self, text: str) -> str:
        """Remove secrets and terminal codes from what a server said."""
        return self._scrub(_TERMINAL_CODES.sub("", text)).encode(errors="replace").decode()

    def _keep(self, name: str, transcript: str) -> None:
        if self._transcripts and transcript:
            self._transcripts.mkdir(parents=True, exist_ok=True)
            stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
            with (self._transcripts / f"{stem}.txt").open("a", encoding="utf-8") as file:
                file.write(f"{self._clean(transcript)}\n\n")
