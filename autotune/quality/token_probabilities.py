"""Reads the token probabilities that one boot gives to fixed text. No sampling noise enters."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.client.endpoint import Endpoint
from autotune.quality import logprobs, pieces
from autotune.quality.suites import divergence
from autotune.quality.suites.divergence import ONE_TOKEN_METHODS, WHOLE_TEXT_METHODS, Reading, Top
from autotune.records import Divergence

# Seconds in full and quick. A GPU reads 10,000 positions whole in a few; one at a time they would take ten minutes.
_WHOLE_TEXT_S, _ONE_TOKEN_S = (120.0, 10.0), (30.0, 4.0)
_PLACES = (12, 5)  # one-token requests in a piece, in full and quick
_CROSS_CHECK_PLACES = 4  # beside a whole reading, which they need only show to be grossly wrong
_OPENING_CHARS = 200  # of a piece, for one-token requests: a server with no cache reads them all again each time
_LEAST_PIECES = 2  # fewer give no standard error
_READ_TWICE = 0.25  # of the reference's pieces, for its own noise
_WORD = re.compile(r"[!-\u024f]{1,16}|\S")  # scripts that have no spaces go by the character


class TokenProbabilities:
    """Reads each piece at most once on a boot, for `divergence` and the `fidelity` suite alike."""

    def __init__(
        self, target: Endpoint, contexts: Sequence[Sequence[Mapping[str, Any]]], reference: Divergence | None
    ) -> None:
        self._target, self._contexts = target, contexts
        self._reference = reference
        self._methods: list[str] | None = None
        self._read: dict[tuple[str, str], list[Top]] = {}  # by method and text

    async def divergence(self, positions: int) -> Divergence | None:
        """Compare this boot with the reference. On the reference, read a part twice to measure its own noise."""
        methods = await self.methods()
        wanted = divergence.unpack(self._reference.packed).pieces if self._reference else {}
        texts: dict[str, list[str]] = {}
        for method in methods:
            of_reference = sum(their_method == method for their_method, _ in wanted)
            most_pieces = len(texts[methods[0]]) if texts else of_reference or None
            texts[method] = await self._read_until(method, positions, most_pieces)
        reading = self._reading([(method, text) for method in methods for text in texts[method]])
        if not reading.pieces:
            return None
        found = Divergence(None, reading.positions(methods[0]), method=methods[0], packed=divergence.pack(reading))
        if self._reference:
            return divergence.between(found, self._reference)
        part = texts[methods[0]][: max(_LEAST_PIECES, round(_READ_TWICE * len(texts[methods[0]])))]
        again = Reading.of({(methods[0], text): await self._ask(methods[0], text) for text in part})
        noise = divergence.compare(again, reading)
        return replace(found, kl=noise.kl, error=noise.error, same_top=noise.same_top)

    async def piece(self, number: int) -> Reading:
        text = next(itertools.islice(self._texts(), number, None))
        methods = await self.methods()
        for method in methods:
            await self._tops(method, text)
        return self._reading([(method, text) for method in methods])

    async def methods(self) -> list[str]:
        """Return the best method that this server offers, and a one-token method if it needs a cross-check."""
        if self._methods is None:
            whole, single = await self._offered(WHOLE_TEXT_METHODS), await self._offered(ONE_TOKEN_METHODS)
            known = divergence.unpack(self._reference.packed).methods if self._reference else set()
            trusted = self._target.speculates is False and bool(known.intersection(whole))
            self._methods = whole if trusted else whole + single
        return self._methods

    async def _offered(self, methods: Sequence[str]) -> list[str]:
        client, text = self._target.client, "The tide was already turning when"
        for method in methods:
            whole = method in WHOLE_TEXT_METHODS
            if await (
                logprobs.whole_text(client, text, method) if whole else logprobs.next_tokens(client, [text], method)
            ):
                return [method]
        return []

    async def _read_until(self, method: str, positions: int, most_pieces: int | None) -> list[str]:
        limit_s = (_WHOLE_TEXT_S if method in WHOLE_TEXT_METHODS else _ONE_TOKEN_S)[self._target.quick]
        deadline, texts = time.monotonic() + limit_s, []
        for text in itertools.islice(self._texts(), most_pieces):
            positions -= len(await self._tops(method, text)) or pieces.PIECE_BYTES  # so that refusals end it too
            texts.append(text)
            if len(texts) >= _LEAST_PIECES and (positions <= 0 or time.monotonic() > deadline):
                break
        return texts

    def _texts(self) -> Iterator[str]:
        """Yield pieces that fit in the context. A text never has more tokens than bytes."""
        return pieces.pieces(self._contexts, min(pieces.PIECE_BYTES, self._target.context() * 3 // 4))

    async def _tops(self, method: str, text: str) -> list[Top]:
        if (method, text) not in self._read:
            self._read[method, text] = await self._ask(method, text)
        return self._read[method, text]

    async def _ask(self, method: str, text: str) -> list[Top]:
        if method in WHOLE_TEXT_METHODS:
            return await logprobs.whole_text(self._target.client, text, method)
        alone = self._methods == [method]
        places = _PLACES[self._target.quick] if alone else _CROSS_CHECK_PLACES
        ends = [word.end() for word in _WORD.finditer(text[:_OPENING_CHARS])][-2::-2][:places]
        tops = await logprobs.next_tokens(self._target.client, [text[:end] for end in reversed(ends)], method)
        return tops[::-1]  # the last place first, so that readings of fewer places still line up

    def _reading(self, keys: Sequence[tuple[str, str]]) -> Reading:
        return Reading.of({key: self._read[key] for key in keys}, may_speculate=self._target.speculates is not False)
