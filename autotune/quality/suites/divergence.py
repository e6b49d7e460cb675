"""How far one trial's token probabilities lie from another's. Pure, and cheap to import."""

from __future__ import annotations

import base64
import hashlib
import heapq
import json
import math
import statistics
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autotune.records import Divergence, Item

Top = Mapping[Any, float]  # log probability of the likeliest tokens; empty where the server gave none that are real

# How an engine was asked, the better first. Readings by different methods do not compare.
WHOLE_TEXT_METHODS = ("prompt_logprobs", "input_logprobs")  # vLLM's and SGLang's
ONE_TOKEN_METHODS = ("completion", "chat")
KEPT_TOKENS = 8  # at each position: 10,000 positions then pack into some 400 kB

_LEAST_MASS = 1e-6
_UNITS_PER_NAT = 2048  # 16 bits then span 32 nats, and rounding adds a KL of about 1e-8
_ROW = struct.Struct(f"<{2 * KEPT_TOKENS}H")  # token, logprob, token, logprob...
_NO_TOKEN = (0, 0xFFFF)
# A KL this many times another, and this much above it, is no longer the difference between two texts.
_GROSS_FACTOR, _GROSS_NATS = 8, 0.02


@dataclass(frozen=True)
class Reading:
    """One boot's probabilities over some pieces of text. Without a piece's text, nothing tells its tokens."""

    pieces: Mapping[tuple[str, str], Sequence[Top]]  # by method and digest of the text
    may_speculate: bool = False  # MTP spoils vLLM's prompt logprobs for some requests

    @classmethod
    def of(cls, tops: Mapping[tuple[str, str], Sequence[Top]], *, may_speculate: bool = False) -> Reading:
        """Build a reading from what the server said, by method and text."""
        pieces = {}
        for (method, text), rows in tops.items():
            secret = hashlib.sha256(text.encode(errors="replace")).digest()
            if rows:
                digest = hashlib.sha256(secret).hexdigest()[:12]
                pieces[method, digest] = [_masked(top, secret + at.to_bytes(4)) for at, top in enumerate(rows)]
        return cls(pieces, may_speculate)

    @property
    def methods(self) -> set[str]:
        return {method for method, _ in self.pieces}

    def positions(self, method: str) -> int:
        return sum(sum(map(bool, rows)) for (used, _), rows in self.pieces.items() if used == method)


class _Piece(NamedTuple):
    """Sums over the positions of one piece."""

    positions: int
    kl: float
    same_top: int

    @property
    def mean_kl(self) -> float:
        return self.kl / self.positions


def between(reading: Divergence, reference: Divergence) -> Divergence:
    """Compare `reading` with `reference` over the pieces that both hold. `kl` is None if there are none."""
    found = compare(unpack(reading.packed), unpack(reference.packed))
    if found.kl is None:
        return replace(reading, kl=None, error=None, same_top=None)
    return replace(found, packed=reading.packed)


def compare(reading: Reading, reference: Reading) -> Divergence:
    """Compare by the best method that both share. Under speculation, pieces that are gross outliers are left out."""
    whole_method, whole = _shared(reading, reference, WHOLE_TEXT_METHODS)
    single = _pooled(*_shared(reading, reference, ONE_TOKEN_METHODS))
    if not whole:
        return single
    if not (reading.may_speculate or reference.may_speculate):
        return _pooled(whole_method, whole)
    usual = statistics.median_low(piece.mean_kl for piece in whole)
    if single.kl is not None and _is_gross(usual, single.kl):
        return single
    return _pooled(whole_method, [piece for piece in whole if not _is_gross(piece.mean_kl, usual)])


def rescored(item: Item, reference: Item) -> Item:
    """Score `item` as 100 x exp(-mean KL). An item without probabilities is returned as it is."""
    if not item.packed:
        return item
    distance = compare(unpack(item.packed), unpack(reference.packed)).kl
    if distance is None:
        return replace(item, score=None, detail="the reference has no logprobs that compare with these")
    return replace(item, score=100 * math.exp(-distance), detail=f"mean KL {distance:.4f}")


def kl(reference: Top, other: Top) -> float:
    """Return KL(reference || other) in nats, over the reference's tokens and one bucket for the rest.

    A token that `other` does not list gets the most that it could have there, so this errs low.
    """
    p = {token: math.exp(value) for token, value in reference.items()}
    q = {token: math.exp(value) for token, value in other.items()}
    unlisted = {token: min(share, min(q.values())) for token, share in p.items() if token not in q}
    scale = min(1.0, max(1 - sum(q.values()), _LEAST_MASS) / max(sum(unlisted.values()), _LEAST_MASS))
    pairs = [(share, q[token] if token in q else unlisted[token] * scale) for token, share in p.items()]
    pairs.append((max(1 - sum(p.values()), _LEAST_MASS), max(1 - sum(b for _, b in pairs), _LEAST_MASS)))
    return max(0.0, sum(a * math.log(a / max(b, 1e-12)) for a, b in pairs if a > 0))


def pack(reading: Reading) -> str:
    pieces = [[*key, _packed_rows(rows)] for key, rows in reading.pieces.items()]
    return json.dumps({"doubtful": reading.may_speculate, "pieces": pieces})


def unpack(packed: str) -> Reading:
    """Decode a stored reading. One that was dropped or is damaged comes back empty."""
    try:
        stored = json.loads(packed)
        pieces = {(method, digest): _unpacked_rows(rows) for method, digest, rows in stored["pieces"]}
    except (ValueError, zlib.error):
        return Reading({})
    return Reading(pieces, stored["doubtful"])


def _masked(top: Top, key: bytes) -> Top:
    """Keep the likeliest tokens, each under 16 bits of a keyed hash, at the precision in which they are stored."""
    masked: dict[int, float] = {}
    for token in heapq.nlargest(KEPT_TOKENS, top, key=top.__getitem__):
        name = hashlib.blake2b(str(token).encode(errors="replace"), key=key, digest_size=2).digest()
        units = min(max(0, round(-top[token] * _UNITS_PER_NAT)), _NO_TOKEN[1] - 1)
        masked.setdefault(int.from_bytes(name), -units / _UNITS_PER_NAT)
    return masked


def _packed_rows(rows: Sequence[Top]) -> str:
    data = bytearray()
    for top in rows:
        numbers = [number for token, value in top.items() for number in (token, round(-value * _UNITS_PER_NAT))]
        data += _ROW.pack(*numbers, *_NO_TOKEN * (KEPT_TOKENS - len(top)))
    return base64.b64encode(zlib.compress(data)).decode()


def _unpacked_rows(packed: str) -> list[Top]:
    rows: list[Top] = []
    for numbers in _ROW.iter_unpack(zlib.decompress(base64.b64decode(packed))):
        entries = zip(numbers[::2], numbers[1::2], strict=True)
        rows.append({token: -units / _UNITS_PER_NAT for token, units in entries if (token, units) != _NO_TOKEN})
    return rows


def _shared(reading: Reading, reference: Reading, methods: Sequence[str]) -> tuple[str, list[_Piece]]:
    method = next((method for method in methods if method in reading.methods & reference.methods), "")
    pieces = []
    for key, rows in reading.pieces.items():
        theirs = reference.pieces.get(key, ())
        if key[0] != method or (method in WHOLE_TEXT_METHODS and len(rows) != len(theirs)):  # another tokenizer
            continue
        pairs = [(p, q) for p, q in zip(theirs, rows, strict=False) if p and q]
        if pairs:
            same_top = sum(q.get(next(iter(p))) == max(q.values()) for p, q in pairs)
            pieces.append(_Piece(len(pairs), sum(kl(p, q) for p, q in pairs), same_top))
    return method, pieces


def _pooled(method: str, pieces: Sequence[_Piece]) -> Divergence:
    """Pool the pieces. A piece's positions share their context, so the standard error is taken between pieces."""
    positions, count = sum(piece.positions for piece in pieces), len(pieces)
    if not positions:
        return Divergence(None, 0)
    mean = sum(piece.kl for piece in pieces) / positions
    squares = sum((piece.kl - mean * piece.positions) ** 2 for piece in pieces)
    error = math.sqrt(squares * count / (count - 1)) / positions if count > 1 else None
    return Divergence(mean, positions, error, sum(piece.same_top for piece in pieces) / positions, method)


def _is_gross(found: float, usual: float) -> bool:
    return found > _GROSS_FACTOR * usual + _GROSS_NATS
