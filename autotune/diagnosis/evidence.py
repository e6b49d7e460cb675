"""All that was seen of one server. None, or an empty value, means that it could not be seen."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.engines import Counters, Engine, Speculation
from autotune.engines.named import KV_DTYPE
from autotune.launch import Launch
from autotune.records import Boot, ModelFacts
from autotune.space import METHOD, NO_SPECULATION, Value

_HIT_SHARE = 0.2  # a chat template's own opening, which any prompt shares, is less than this


@dataclass(frozen=True)
class Repeat:
    """A prompt that was sent again straight after it had been answered."""

    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not count them
    first_s: float  # to the first token
    again_s: float
    is_conclusive: bool  # whether a sound cache would certainly have hit
    hits_when_asked: bool = False  # llama.cpp used its cache once the request itself asked for that

    @property
    def hit(self) -> bool:
        if self.cached_tokens is None:
            return self.again_s < self.first_s / 2
        return self.cached_tokens >= _HIT_SHARE * self.prompt_tokens


@dataclass(frozen=True)
class Drafts:
    """What speculation did while the probes' replies were written."""

    reply_tokens: int
    drafted_tokens: int | None  # older SGLang does not count them
    accepted_tokens: int
    first_position: float | None = None  # the share of drafts whose first token was accepted


@dataclass(frozen=True)
class Probed:
    """What a few short requests showed. A flaw completes "replies ...", and is None for a sound reply."""

    repeat: Repeat | None = None
    drafts: Drafts | None = None
    flaws: tuple[str | None, ...] = ()  # one for each reply that was asked for alone
    overlap_flaws: tuple[str | None, ...] = ()  # one for each reply that was asked for beside others
    natural_flaws: frozenset[str] = frozenset()  # the kinds that a sound model also shows now and then
    seats: int | None = None  # the most replies that were written at once, when more were asked for
    decode_tps: float | None = None  # of one stream on an idle server
    call_as_text: bool = False
    refuses_tools: bool = False
    thinking_as_text: bool = False
    thinking_share: float | None = None  # of the reply to a simple question
    thinking_s: float | None = None


@dataclass(frozen=True)
class Machine:
    """The server's host while the probes ran."""

    gpu: str | None = None
    slow_clock_mhz: float | None = None  # the highest clock of the busy GPU, if that is far below its usual one
    swapped_mib: float | None = None  # moved to or from swap


@dataclass(frozen=True)
class Evidence:
    """The input of every rule."""

    engine: Engine
    launch: Launch | None = None
    facts: ModelFacts = field(default_factory=ModelFacts)
    log: str = ""
    pages: Mapping[str, str] = field(default_factory=dict)  # the server's own pages, such as /metrics, by path
    boot: Boot = field(default_factory=lambda: Boot(0.0))
    load: tuple[Counters, ...] = ()  # read a moment apart, while no probe ran
    probed: Probed = Probed()
    machine: Machine | None = None
    streams: tuple[int, ...] = ()  # of a study: how many it sends at once, with the number that decides first
    draft_counts: tuple[int, ...] = ()  # of a study: the token counts that it may try

    def flag(self, knob: str) -> Value:
        """Return the launch's value of a knob, or None if the launch is not known."""
        return self.engine.value_of(self.launch, knob, self.facts) if self.launch else None

    @property
    def totals(self) -> Counters:
        """The counters since the server's start."""
        return self.load[-1] if self.load else Counters()

    @property
    def is_busy(self) -> bool:
        """Whether others were using the server."""
        return any(counters.running or counters.waiting for counters in self.load)

    @property
    def seats(self) -> int | None:
        """The most requests that the server runs at once."""
        return self.boot.seats or self.probed.seats

    @property
    def speculation(self) -> Speculation | None:
        return self.engine.speculation(self.launch) if self.launch else None

    @property
    def speculates(self) -> bool | None:
        """Whether the server drafts tokens by any method; None if nothing tells."""
        method = self.boot.resolved.get(METHOD)
        if method is not None and not self.speculation:
            return method != NO_SPECULATION
        if self.speculation or self.probed.drafts or self.totals.drafts is not None:
            return True
        # vLLM lists its speculation counters from the start, so a page without them says that there is none.
        lists_counters = self.engine.name == "vllm" and self.totals.running is not None
        return False if self.launch or lists_counters or self.engine.name == "llama_cpp" else None

    @property
    def has_quantised_kv(self) -> bool:
        stated = self.flag(KV_DTYPE) if self.engine.has_named_knobs else None
        return bool(re.search(r"fp[48]|q\d", str(self.boot.resolved.get(KV_DTYPE, stated))))
