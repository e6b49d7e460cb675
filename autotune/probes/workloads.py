"""The shipped workloads, and the requests that any workload makes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autotune import cells as _cells
from autotune.cells import ARENA, SOAK
from autotune.probes import text
from autotune.records import Workload

MIXED = "mixed"
_TEMPLATE_TOKENS = 96  # left free for the chat template and the instruction
_TURN_TOKENS = 96  # what each earlier turn adds to an agent's prompt
_SOAK_PREFIXES = 3
# Else a thinking model would spend a reply on prose, and write no code.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}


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
_SOAK_SIZES = (Size(10_000, 256), Size(4000, 48), Size(160, 8))
_BLEND = ("chat", "code", "agent", "long-context")
SHIPPED = (MIXED, *_SIZES)


@dataclass(frozen=True)
class Native:
    """A request in the protocol that its client spoke, for a server that has that endpoint."""

    path: str
    body: Mapping[str, Any]  # whole, but for `model` and `stream`


@dataclass(frozen=True)
class Request:
    """One turn of a conversation, as a Chat Completions request."""

    name: str  # the same in every trial
    part: str
    messages: Sequence[Mapping[str, Any]]
    max_tokens: int
    warm: bool = False  # its prefix is meant to be cached
    fields: Mapping[str, Any] = field(default_factory=dict)  # the rest of the body: tools, sampling and the like
    timed: bool = True  # False if it only fills the cache as the turns before it did
    native: Native | None = None

    @property
    def body(self) -> dict[str, Any]:
        return {"messages": self.messages, "max_tokens": self.max_tokens, **self.fields}


def is_arena(cell: _cells.Cell) -> bool:
    return cell.workload.name == ARENA and not cell.workload.prompts


def is_exact(cell: _cells.Cell) -> bool:
    """Whether its lengths were asked for by number."""
    return is_arena(cell) or bool(cell.depth or cell.workload.prompt_tokens)


@dataclass(frozen=True)
class Cell(_cells.Cell):
    @property
    def parts(self) -> tuple[str, ...]:
        return _BLEND if self.workload.name == MIXED and not self.workload.prompts else (self.workload.name,)

    @property
    def is_arena(self) -> bool:
        return is_arena(self)

    @property
    def is_exact(self) -> bool:
        return is_exact(self)


def cells(workload: Workload, *, quick: bool) -> list[Cell]:
    arena = workload.name == ARENA and not workload.prompts
    concurrencies = workload.concurrency or ((1, 2) if quick else (1, 2, 4) if arena else (1, 4))
    depths = workload.depth or ((0,) if not arena else (0, 4096) if quick else (0, 4096, 8192))
    return [Cell(workload, streams, depth) for depth, streams in itertools.product(depths, concurrencies)]


@dataclass(frozen=True)
class Script:
    """The requests of one cell on one server."""

    cell: _cells.Cell
    tag: str  # under a new tag, no conversation finds anything of an earlier one in the server's cache
    context: int
    chars_per_token: float
    brevity: int  # index into the sizes
    verbatim: bool  # the user's prompts are new to this server, and need no label to keep them out of its cache
    temperature: float | None = None  # in place of the requests' own
    first_release: bool = False  # a study that the first release began keeps its prompts

    @property
    def parts(self) -> tuple[str, ...]:
        workload = self.cell.workload
        return _BLEND if workload.name == MIXED and not workload.prompts else (workload.name,)

    def size(self, part: str) -> Size:
        workload, usual = self.cell.workload, _SIZES[part][self.brevity]
        reply = min(workload.max_tokens or usual.reply, self.context // (2 if workload.max_tokens else 4))
        free = self.context - self.cell.depth - reply - _TEMPLATE_TOKENS - (2 * _TURN_TOKENS if part == "agent" else 0)
        room = int(free * (0.7 if part == "code" else 0.9))
        return Size(max(0, min(workload.prompt_tokens or usual.prompt, room)), reply)

    @property
    def fits(self) -> bool:
        return not self.cell.depth or self.cell.depth + 512 <= self.context * 0.95

    def conversation(self, number: int) -> list[Request]:
        """Its turns in order. A blend has one conversation of each part, so that any one is a fair sample."""
        if self.cell.workload.prompts:
            turns = [self._own(number)]
        elif self.cell.workload == SOAK:
            turns = [self._soak(number)]
        else:
            turns = [turn for part in self.parts for turn in self._shipped(part, number)]
        if self.temperature is None:
            return turns
        return [replace(turn, fields={**turn.fields, "temperature": self.temperature}) for turn in turns]

    def round(self, number: int) -> list[list[Request]]:
        width = self.cell.concurrency
        conversations = map(self.conversation, range(number * width, (number + 1) * width))
        return [list(batch) for batch in zip(*conversations, strict=True)]

    def _soak(self, number: int) -> Request:
        """Conversations that run together share a long prefix, and it comes back a few batches later."""
        usual = _SOAK_SIZES[self.brevity]
        tokens = min(usual.prompt, self.context // 2)
        shared = f"{self.tag}{number // self.cell.concurrency % _SOAK_PREFIXES}"
        prefix = f"[{text.label(shared)}] {self._prose(shared, tokens)}"
        question = f"{self._prose(f'soak+{number}', tokens / 20)}\n\n{text.TASKS[number % len(text.TASKS)]}"
        messages = [{"role": "user", "content": f"{prefix}\n\n{question}"}]
        return Request(f"soak-{number}", SOAK.name, messages, min(usual.reply, self.context // 4))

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
        fields: dict[str, Any] = {"min_tokens": size.reply, "ignore_eos": True} if part == ARENA else {}
        if part == "code":
            fields = _NO_THINKING
        return [Request(name, part, [*messages, {"role": "user", "content": label + body}], size.reply, fields=fields)]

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
