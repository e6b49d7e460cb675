"""The shipped workloads, and the requests that any workload makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autotune.cells import ARENA, SOAK, SPARK_ARENA, Cell
from autotune.client import text
from autotune.client.http import NO_THINKING
from autotune.records import Conversation
from autotune.speed import subjects
from autotune.traffic import images, prompts, replay
from autotune.traffic.protocols import CHAT, Json, Protocol, Reader

MIXED = "mixed"
_TEMPLATE_TOKENS = 96  # left free for the chat template and the instruction
_TURN_TOKENS = 96  # what each earlier turn adds to an agent's prompt
_ANSWER_TOKENS = 72  # of those. On a CPU, llama.cpp reads fewer than 64 new tokens six times more slowly
_SOAK_PREFIXES = 3
_CODE_CHARS = 0.7  # of a token of code, as a share of those of a token of prose
_SPARE, _SPARE_TOKENS = 1.1, 64  # by which a filler is too long
_AGENT_TURNS = 3


class Size(NamedTuple):
    """Of a turn, in tokens."""

    prompt: int
    reply: int


# In full, quick, and quick on a small context. Replies are long so that one burst of drafts cannot sway a rate.
_SIZES = {
    "chat": (Size(0, 400), Size(0, 64), Size(0, 20)),
    "code": (Size(600, 400), Size(200, 64), Size(40, 32)),
    "new-code": (Size(0, 400), Size(0, 64), Size(0, 20)),
    # Even on a CPU, the prefix must take much longer to read than the rest of a turn, or its caching would not show.
    "agent": (Size(8000, 160), Size(2500, 48), Size(512, 10)),
    "long-context": (Size(10_000, 400), Size(2500, 64), Size(160, 16)),
    ARENA: (Size(2048, 128), Size(2048, 128), Size(256, 32)),
    SPARK_ARENA: (Size(2048, 128), Size(2048, 128), Size(256, 32)),
}
_SOAK_SIZES = (Size(10_000, 256), Size(4000, 48), Size(160, 8))
_BLEND = ("chat", "code", "new-code", "agent", "long-context")
SHIPPED = (MIXED, *_SIZES)


@dataclass(frozen=True)
class Native:
    """A request in the protocol that its client spoke, for a server that has that endpoint."""

    protocol: Protocol
    body: Mapping[str, Any]  # whole, but for `model`, `stream` and the limit on the reply
    fallback: str  # what to tell the user if it is sent as a chat instead

    @property
    def path(self) -> str:
        return self.protocol.path

    @property
    def reader(self) -> Callable[[], Reader]:
        return self.protocol.reader


@dataclass(frozen=True)
class Filler:
    """Generated text that is longer than it should be, and is cut once the server has counted its tokens."""

    text: str
    tokens: int
    chars_per_token: float  # for a server that does not count
    counts_whole_prompt: bool  # whether `tokens` is the length of the prompt with its template, or of this text alone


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
    fillers: tuple[Filler, ...] = ()
    origin: str | None = None  # where the owner finds it in their own file

    @property
    def body(self) -> dict[str, Any]:
        return CHAT.with_limit({"messages": self.messages, **self.fields}, self.max_tokens)

    @property
    def native_body(self) -> dict[str, Any]:
        """The body for `native.path`, or that of the chat if there is no other."""
        return self.native.protocol.with_limit(self.native.body, self.max_tokens) if self.native else self.body


def is_arena(cell: Cell) -> bool:
    return cell.workload.name in (ARENA, SPARK_ARENA) and not cell.workload.prompts


def is_exact(cell: Cell) -> bool:
    """Return whether the cell's lengths were asked for by number."""
    return is_arena(cell) or bool(cell.depth or cell.workload.prompt_tokens)


@dataclass(frozen=True)
class CellRequests:
    """The requests of one cell on one server."""

    cell: Cell
    tag: str  # under a new tag, no conversation finds anything of an earlier one in the server's cache
    context: int
    chars_per_token: float
    brevity: int  # index into the sizes
    verbatim: bool  # the user's prompts are new to this server, and need no label to keep them out of its cache
    temperature: float | None = None  # in place of the requests' own

    @property
    def parts(self) -> tuple[str, ...]:
        workload = self.cell.workload
        if workload.name != MIXED or workload.prompts:
            return (workload.name,)
        return _BLEND

    def size(self, part: str) -> Size:
        workload, usual = self.cell.workload, _SIZES[part][self.brevity]
        reply = min(workload.max_tokens or usual.reply, self.context // (2 if workload.max_tokens else 4))
        free = self.context - self.cell.depth - reply - _TEMPLATE_TOKENS - (2 * _TURN_TOKENS if part == "agent" else 0)
        room = int(free * (_CODE_CHARS if part == "code" else 0.9))
        return Size(max(0, min(workload.prompt_tokens or usual.prompt, room)), reply)

    @property
    def fits(self) -> bool:
        return not self.cell.depth or self.cell.depth + 512 <= self.context * 0.95

    def conversation(self, number: int) -> list[Request]:
        """Build a conversation's turns in order. A blend has some of each part, so that any one is a fair sample."""
        if own := self.cell.workload.prompts:
            if own[number % len(own)].turns:
                return self._recorded(number, own[number % len(own)])
            turns = [self._own(number)]
        elif self.cell.workload == SOAK:
            turns = [self._soak(number)]
        else:
            turns = [turn for part in self.parts for turn in self._shipped(part, number)]
        return [replace(turn, fields=self._with_temperature(turn.fields)) for turn in turns]

    def _with_temperature(self, fields: Mapping[str, Any]) -> Json:
        return {**fields} if self.temperature is None else {**fields, "temperature": self.temperature}

    def _soak(self, number: int) -> Request:
        """Build a request whose long prefix its whole batch shares, and which comes back a few batches later.

        It is greedy, so that one broken reply cannot be put down to an unlikely token.
        """
        usual = _SOAK_SIZES[self.brevity]
        tokens = min(usual.prompt, self.context // 2)
        shared = f"{self.tag}{number // self.cell.concurrency % _SOAK_PREFIXES}"
        prefix = f"[{text.label(shared)}] {self._prose(shared, tokens)}"
        question = f"{self._prose(f'soak+{number}', tokens / 20)}\n\n{subjects.task_on_notes(number)}"
        messages = [{"role": "user", "content": f"{prefix}\n\n{question}"}]
        limit = min(usual.reply, self.context // 4)
        return Request(f"soak-{number}", SOAK.name, messages, limit, fields={"temperature": 0})

    def _prose(self, seed: str, tokens: float, office: int = 0) -> str:
        return text.prose(seed, int(tokens * self.chars_per_token), office)

    def _opening(self, name: str, *, spare: bool = False) -> tuple[str, list[dict[str, Any]]]:
        """Return the label for the first message, and the messages that give the depth."""
        label = f"[{text.label(self.tag + name)}] "
        if not self.cell.depth:
            return label, []
        tokens = _with_spare(self.cell.depth) if spare else self.cell.depth
        return "", [{"role": "system", "content": label + self._prose(f"depth{name}", tokens)}]

    def _office(self, number: int) -> int:
        """Choose the subject of the notes.

        Exact lengths keep to the one on which characters per token were measured.
        """
        return 0 if is_exact(self.cell) else number % len(text.OFFICES)

    def _shipped(self, part: str, number: int) -> list[Request]:
        name, size, depth = f"{part}-{number}", self.size(part), self.cell.depth
        label, deep = self._opening(name, spare=True)
        fillers = [Filler(message["content"], depth, self.chars_per_token, False) for message in deep]
        is_counted = size.prompt > 0 and (is_arena(self.cell) or bool(self.cell.workload.prompt_tokens))
        tokens = _with_spare(size.prompt) if is_counted else size.prompt
        chars_per_token = self.chars_per_token * (_CODE_CHARS if part == "code" else 1)
        if part == "code":
            material = text.code(
                name, int(tokens * (self.chars_per_token if is_counted else chars_per_token)), varied=True
            )
        else:
            material = self._prose(name, tokens, self._office(number)) if tokens or part == "agent" else ""
        if is_counted:
            fillers.append(Filler(material, depth + size.prompt, chars_per_token, True))
        if part == "agent":
            opening = "".join(f"{message['content']}\n" for message in deep) + label
            first, *later = self._session(name, number, opening, material, size.reply)
            return [replace(first, fillers=tuple(fillers)), *later]
        fields: Json = NO_THINKING if part in ("code", "new-code") else {}  # or a thinking model would write no code
        if is_arena(self.cell):
            fields = {"min_tokens": size.reply, "ignore_eos": True}
        messages = [*deep, {"role": "user", "content": label + _question(part, number, material)}]
        request = Request(name, part, messages, size.reply, fields=fields, fillers=tuple(fillers))
        if part == SPARK_ARENA and deep:  # its profile has the server read the depth first, and times what follows
            return [Request(f"{name}.depth", part, [*deep, {"role": "user", "content": "."}], 1, timed=False), request]
        return [request]

    def _session(self, name: str, number: int, opening: str, notes: str, reply_tokens: int) -> list[Request]:
        """Build turns over one long prefix. Earlier answers are scripted, so that every trial reads the same text."""
        office = self._office(number)
        messages = [{"role": "system", "content": f"{opening}You help {text.OFFICES[office]}. Its notes:\n{notes}"}]
        requests = []
        for turn in range(_AGENT_TURNS):
            messages = [*messages, {"role": "user", "content": subjects.task_on_notes(number * _AGENT_TURNS + turn)}]
            requests.append(Request(f"{name}.{turn}", "agent", messages, reply_tokens, warm=turn > 0))
            answer = self._prose(f"{name}.{turn}", _ANSWER_TOKENS, office)
            messages = [*messages, {"role": "assistant", "content": answer}]
        return requests

    def _own(self, index: int) -> Request:
        workload = self.cell.workload
        lap, at = divmod(index, len(workload.prompts))
        prompt = workload.prompts[at]
        messages = images.restored(list(prompt.messages), workload.images)
        label, deep = self._opening(f"lap{lap}")  # one for the whole lap, so prefixes that the prompts share stay so
        if deep and messages[0]["role"] == "system":
            label, deep = f"{deep[0]['content']}\n", []
        if lap or not self.verbatim or self.cell.depth:
            _, messages = prompts.opened_with(label, CHAT, {}, messages)
        limit = workload.max_tokens or prompt.max_tokens
        usual = min(_SIZES["chat"][self.brevity].reply, self.context // 4)
        name = f"{workload.name}-{at}"
        return Request(name, workload.name, [*deep, *messages], limit or usual, origin=f"prompt {at + 1}")

    def _recorded(self, number: int, conversation: Conversation) -> list[Request]:
        """Build the requests as they were recorded, with a label in front if the server may have seen them."""
        workload = self.cell.workload
        label, deep = self._opening(f"recorded{number}")
        opening = f"{deep[0]['content']}\n" if deep else label
        most = min(replay.MOST_REPLY_TOKENS[self.brevity], self.context // 4)
        requests = []
        for at, recorded in enumerate(replay.requests(conversation, workload.images)):
            protocol, fields, messages = recorded.protocol, recorded.fields, recorded.messages
            if deep or not self.verbatim or number >= len(workload.prompts):
                fields, messages = prompts.opened_with(opening, protocol, fields, messages)
            fields = self._with_temperature(fields)
            lost: set[str] = set()
            chat = protocol.to_chat(fields, messages, lost)
            native = Native(protocol, {**fields, protocol.messages_key: messages}, _fallback(protocol, lost))
            limit = workload.max_tokens or recorded.limit(most)
            requests.append(
                Request(
                    f"{workload.name}-{number % len(workload.prompts)}.{at}",
                    workload.name,
                    chat.pop("messages"),
                    max_tokens=limit if recorded.turn.timed else protocol.least_limit,
                    warm=at > 0,
                    fields=chat,
                    timed=recorded.turn.timed,
                    native=None if protocol is CHAT else native,
                    origin=recorded.turn.origin,
                )
            )
        return requests


def _with_spare(tokens: int) -> int:
    return int(tokens * _SPARE) + _SPARE_TOKENS


def _question(part: str, number: int, material: str) -> str:
    if part == "code":
        return text.edit_request(material)
    if part not in ("chat", "new-code"):
        return f"{material}\n\n{subjects.task_on_notes(number * _AGENT_TURNS)}"
    question = subjects.question(number) if part == "chat" else subjects.program(number)
    return f"{material}\n\nNow, something else. {question}" if material else question


def _fallback(protocol: Protocol, lost: set[str]) -> str:
    without = f", without {', '.join(sorted(lost))}" if lost else ""
    return f"the server did not take {protocol.title}, so requests were converted to {CHAT.title}{without}"
