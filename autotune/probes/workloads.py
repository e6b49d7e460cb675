"""The shipped workloads, and the requests that any workload makes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.probes import text
from autotune.records import Workload

MIXED, ARENA = "mixed", "arena"
_TEMPLATE_TOKENS = 96  # left free for the chat template and the instruction
_TURN_TOKENS = 96  # what each earlier turn adds to an agent's prompt


class Size(NamedTuple):
    prompt: int
    reply: int


# In full, quick, and quick on a small context. Replies are long so that one burst of drafts cannot sway a rate.
_SIZES = {
    "chat": (Size(0, 400), Size(0, 64), Size(0, 20)),
    "code": (Size(600, 400), Size(200, 64), Size(40, 32)),
    "agent": (Size(8000, 160), Size(2500, 48), Size(128, 10)),
    "long-context": (Size(10_000, 400), Size(2500, 64), Size(160, 16)),
    ARENA: (Size(2048, 128), Size(2048, 128), Size(256, 32)),
}
_BLEND = ("chat", "code", "agent", "long-context")
SHIPPED = (MIXED, *_SIZES)


@dataclass(frozen=True)
class Request:
    name: str  # the same in every trial
    part: str
    messages: Sequence[Mapping[str, Any]]
    max_tokens: int
    warm: bool = False  # its prefix is meant to be cached


@dataclass(frozen=True)
class Cell:
    """One workload at one concurrency and depth."""

    workload: Workload
    concurrency: int
    depth: int

    @property
    def parts(self) -> tuple[str, ...]:
        return _BLEND if self.workload.name == MIXED and not self.workload.prompts else (self.workload.name,)

    @property
    def is_arena(self) -> bool:
        return self.workload.name == ARENA and not self.workload.prompts

    @property
    def is_exact(self) -> bool:
        """Whether its lengths were asked for by number."""
        return self.is_arena or bool(self.depth or self.workload.prompt_tokens)


def cells(workload: Workload, *, quick: bool) -> list[Cell]:
    arena = workload.name == ARENA and not workload.prompts
    concurrencies = workload.concurrency or ((1, 2) if quick else (1, 2, 4) if arena else (1, 4))
    depths = workload.depth or ((0,) if not arena else (0, 4096) if quick else (0, 4096, 8192))
    return [Cell(workload, streams, depth) for depth, streams in itertools.product(depths, concurrencies)]


@dataclass(frozen=True)
class Script:
    """The requests of one cell on one server."""

    cell: Cell
    tag: str
    context: int
    chars_per_token: float
    brevity: int  # index into the sizes
    verbatim: bool  # the user's prompts are new to this server, and need no label to keep them out of its cache

    def size(self, part: str) -> Size:
        workload, usual = self.cell.workload, _SIZES[part][self.brevity]
        reply = min(workload.max_tokens or usual.reply, self.context // (2 if workload.max_tokens else 4))
        free = self.context - self.cell.depth - reply - _TEMPLATE_TOKENS - (2 * _TURN_TOKENS if part == "agent" else 0)
        room = int(free * (0.7 if part == "code" else 0.9))
        return Size(max(0, min(workload.prompt_tokens or usual.prompt, room)), reply)

    @property
    def fits(self) -> bool:
        return not self.cell.depth or self.cell.depth + 512 <= self.context * 0.95

    def round(self, number: int) -> list[list[Request]]:
        """Batches that run one after another; each has one request for each stream."""
        width = self.cell.concurrency
        indexes = range(number * width, (number + 1) * width)
        if self.cell.workload.prompts:
            return [[self._own(index) for index in indexes]]
        return [
            list(batch)
            for part in self.cell.parts
            for batch in zip(*(self._shipped(part, index) for index in indexes), strict=True)
        ]

    def _prose(self, seed: str, tokens: float) -> str:
        return text.prose(seed, int(tokens * self.chars_per_token))

    def _opening(self, name: str) -> tuple[str, list[dict[str, Any]]]:
        """The label for the first message, and the messages that give the depth."""
        label = f"[{text.label(self.tag + name)}] "
        if not self.cell.depth:
            return label, []
        return "", [{"role": "system", "content": label + self._prose(f"depth{name}", self.cell.depth)}]

    def _shipped(self, part: str, index: int) -> list[Request]:
        name, size = f"{part}-{index}", self.size(part)
        label, messages = self._opening(name)
        if part == "agent":
            return self._session(name, index, label, messages, size)
        if part == "code":
            body = text.edit_request(text.code(name, int(size.prompt * self.chars_per_token * 0.7)))
        elif part == "chat":
            notes = f"{self._prose(name, size.prompt - 40)}\n\nNow, something else. " if size.prompt > 60 else ""
            body = notes + text.QUESTIONS[index % len(text.QUESTIONS)]
        else:
            body = f"{self._prose(name, size.prompt - 40)}\n\n{text.TASKS[index % len(text.TASKS)]}"
        return [Request(name, part, [*messages, {"role": "user", "content": label + body}], size.reply)]

    def _session(self, name: str, index: int, label: str, deep: list[dict[str, Any]], size: Size) -> list[Request]:
        """Turns over one long prefix. Earlier answers are scripted, so that every trial reads the same text."""
        opening = "".join(f"{message['content']}\n" for message in deep) + label
        brief = f"{opening}You help a town's works office. Its notes:\n{self._prose(name, size.prompt)}"
        messages, requests = [{"role": "system", "content": brief}], []
        for turn in range(2 if self.brevity else 3):
            messages = [*messages, {"role": "user", "content": text.TASKS[(index + turn) % len(text.TASKS)]}]
            requests.append(Request(f"{name}.{turn}", "agent", messages, size.reply, warm=turn > 0))
            messages = [*messages, {"role": "assistant", "content": self._prose(f"{name}.{turn}", 40)}]
        return requests

    def _own(self, index: int) -> Request:
        workload = self.cell.workload
        lap, at = divmod(index, len(workload.prompts))
        prompt = workload.prompts[at]
        messages = [dict(message) for message in prompt.messages]
        label, deep = self._opening(f"lap{lap}")  # one for the whole lap, so prefixes that the prompts share stay so
        if deep and messages[0]["role"] == "system":
            label, deep = f"{deep[0]['content']}\n", []
        if (lap or not self.verbatim or self.cell.depth) and isinstance(messages[0].get("content"), str):
            messages[0]["content"] = label + messages[0]["content"]
        limit = workload.max_tokens or prompt.max_tokens
        usual = min(_SIZES["chat"][self.brevity].reply, self.context // 4)
        return Request(f"{workload.name}-{index}", workload.name, [*deep, *messages], limit or usual)
