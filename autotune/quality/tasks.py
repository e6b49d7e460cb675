"""Small tasks that have one right answer. The checks set each in two forms. Pure."""

from __future__ import annotations

import base64
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.client import symptoms, text
from autotune.client.http import parse_json, user
from autotune.client.reply import Reply
from autotune.quality.attempts import Judge

WRONG_CALL = "the tool call was not the one asked for"
TOOL = {
    "type": "function",
    "function": {
        "name": "book_room",
        "description": "Book a meeting room.",
        "parameters": {
            "type": "object",
            "properties": {"room": {"type": "string"}, "seats": {"type": "integer"}},
            "required": ["room", "seats"],
        },
    },
}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "floors": {"type": "integer"}},
    "required": ["city", "floors"],
    "additionalProperties": False,
}
_SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"name": "building", "schema": _SCHEMA, "strict": True}}
_IMAGE_PIXELS = 224  # of each side: some image processors refuse much less


@dataclass(frozen=True)
class Task:
    """One request, and the judge of its reply."""

    messages: list[dict[str, Any]]
    judge: Judge
    fields: Mapping[str, Any] = field(default_factory=dict)  # the rest of the request's body


def recall(notes: str, place: str, code: str) -> Task:
    """Ask for a fact that `notes` hold in the words of `fact`."""
    wrong = f"it did not recall {code!r} from a long prompt"
    prompt = f"{notes}\n\nWhat is the access code of the {place}? Answer briefly."
    return Task(user(prompt), lambda reply: None if code in reply.answer.lower() else wrong)


def fact(place: str, code: str) -> str:
    return f"\nThe access code of the {place} is {code}.\n"


def copy_edit(source: str) -> Task:
    wanted = "".join(source.replace("items", "rows").split())
    wrong = "the copied code was not the code with that one change"
    return Task(user(text.edit_request(source)), lambda r: None if wanted in "".join(r.answer.split()) else wrong)


def _tool_call(room: str, seats: int) -> Task:
    def judge(reply: Reply) -> str | None:
        calls = [(call["name"], parse_json(call["arguments"])) for call in reply.calls.values()]
        if calls == [("book_room", {"room": room, "seats": seats})]:
            return None
        return WRONG_CALL if calls else "it made no tool call"

    return Task(user(f'Use the tool to book room "{room}" with seats {seats}.'), judge, {"tools": [TOOL]})


def _json(city: str, floors: int) -> Task:
    def judge(reply: Reply) -> str | None:
        answer = reply.answer
        found = parse_json(answer[answer.find("{") : answer.rfind("}") + 1])  # a fence or a preamble is no damage
        if flaw := symptoms.symptom(reply.text):
            return f"replies {flaw}"
        if not isinstance(found, dict):
            return "the reply was not a valid JSON object"
        return None if city in found.values() else "the JSON did not hold what was asked for"

    return Task(user(f'Reply with only a JSON object in which city is "{city}" and floors is {floors}.'), judge)


def _image(colour: str, pixel: tuple[int, int, int]) -> Task:
    url = f"data:image/png;base64,{base64.b64encode(_png(bytes(pixel))).decode()}"
    question = {"type": "text", "text": "What colour is this image? Answer with one word."}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}]
    wrong = f"it did not see that an image is {colour}"
    return Task(messages, lambda reply: None if colour in reply.answer.lower() else wrong)


def _png(pixel: bytes) -> bytes:
    """Encode a square of one colour, with 8 bits each for red, green and blue."""
    header = struct.pack(">2I5B", _IMAGE_PIXELS, _IMAGE_PIXELS, 8, 2, 0, 0, 0)
    rows = (b"\0" + pixel * _IMAGE_PIXELS) * _IMAGE_PIXELS
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


TOOL_CALLS = (_tool_call("Larch-2B", 14), _tool_call("Heron-7", 6))
JSON_OBJECTS = (_json("Lisbon", 12), _json("Oslo", 7))
# A grammar allows whitespace without end, and some drafters then write nothing else.
JSON_SCHEMAS = tuple(replace(task, fields={"response_format": _SCHEMA_FORMAT}) for task in JSON_OBJECTS)
IMAGES = (_image("red", (255, 0, 0)), _image("blue", (0, 0, 255)))
