"""OpenAI Responses, which Codex speaks."""

from __future__ import annotations

import json

from autotune.traffic.protocols.base import (
    SAMPLING,
    Json,
    Protocol,
    blocks,
    call_chunk,
    chat_call,
    chat_content,
    chat_tool,
    chat_usage,
    chunk,
    system_first,
)

# A custom tool takes free text. A chat has only functions, so there it takes that text as its one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _to_chat(fields: Json, messages: list[Json], lost: set[str]) -> Json:
    rest = dict(fields)
    body = {key: rest.pop(key) for key in (*SAMPLING, "stop") if key in rest}
    converted = [{"role": "system", "content": rest.pop("instructions")}] if rest.get("instructions") else []
    for item in messages:
        _add(converted, item, lost)
    reasoning, text = dict(rest.pop("reasoning", {})), dict(rest.pop("text", {}))
    if effort := reasoning.pop("effort", None):
        body["reasoning_effort"] = effort
    if shape := dict(text.pop("format", {})):
        kind = shape.pop("type")
        body["response_format"] = {"type": kind, kind: shape} if shape else {"type": kind}
    if tools := _tools(rest.pop("tools", []), lost):
        body |= {"tools": tools, **_choice(rest, lost)}
    lost.update(rest, (f"reasoning.{key}" for key in reasoning), (f"text.{key}" for key in text))
    return {**body, "messages": system_first(converted)}


def _add(chat: list[Json], item: Json, lost: set[str]) -> None:
    """Thoughts, words and calls that follow each other are separate items, but one message of a chat."""

    def reply() -> Json:
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": ""})
        return chat[-1]

    match item.get("type", "message"):
        case "message" if item["role"] == "assistant":
            reply()["content"] += "".join(part.get("text", "") for part in _parts(item.get("content"), lost))
        case "message" if item["role"] == "user":
            chat.append({"role": "user", "content": chat_content(_parts(item.get("content"), lost))})
        case "message":  # few chat templates know a developer
            chat.append({"role": "system", "content": chat_content(_parts(item.get("content"), lost))})
        case "reasoning":
            thoughts = _parts(item.get("content") or item.get("summary"), lost)
            reply()["reasoning_content"] = chat_content(thoughts)
            if not thoughts:
                lost.add("encrypted reasoning")
        case "function_call" | "custom_tool_call":
            arguments = item.get("arguments") or json.dumps({"input": item["input"]} if "input" in item else {})
            reply().setdefault("tool_calls", []).append(chat_call(item.get("call_id"), item.get("name"), arguments))
        case "function_call_output" | "custom_tool_call_output":
            result = chat_content(_parts(item.get("output"), lost))
            chat.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        case kind:
            lost.add(f"{kind} items")


def _parts(content: object, lost: set[str]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks(content):
        if "text" in block or "refusal" in block:
            parts.append({"type": "text", "text": block.get("text") or block.get("refusal", "")})
        elif block.get("image_url"):
            parts.append({"type": "image_url", "image_url": {"url": block["image_url"]}})
        else:
            lost.add(f"{block.get('type')} parts")
    return parts


def _tools(tools: list[Json], lost: set[str]) -> list[Json]:
    converted = []
    for tool in tools:
        if tool.get("type") == "function":
            converted.append(chat_tool(tool, tool.get("parameters")))
        elif tool.get("type") == "namespace":  # a call names the tool itself, and the namespace beside it
            converted += _tools(tool["tools"], lost)
            lost.add("the namespaces of tools")
        elif tool.get("type") == "custom":
            converted.append(chat_tool(tool, _FREE_TEXT))
            if "format" in tool:
                lost.add("the format of custom tools")
        else:
            lost.add(f"{tool.get('type')} tools")
    return converted


def _choice(rest: Json, lost: set[str]) -> Json:
    fields: Json = {key: rest.pop(key) for key in ("tool_choice", "parallel_tool_calls") if key in rest}
    if isinstance(fields.get("tool_choice"), dict):
        if name := fields.pop("tool_choice").get("name"):
            fields["tool_choice"] = {"type": "function", "function": {"name": name}}
        else:
            lost.add("tool_choice")
    return fields


class _Reader:
    """Reads one reply. Not every engine numbers the items of its output, so calls are counted as they begin."""

    def __init__(self) -> None:
        self._calls: dict[object, int] = {}  # by the item's id

    def __call__(self, event: Json) -> Json | None:
        item = event.get("item") or {}
        match event.get("type", event.get("object")):
            case "response.output_text.delta" | "response.refusal.delta" | "response.custom_tool_call_input.delta":
                return chunk(content=event["delta"])
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                return chunk(reasoning_content=event["delta"])
            case "response.output_item.added" if item.get("type") == "function_call":
                index = self._calls.setdefault(item.get("id") or item.get("call_id") or object(), len(self._calls))
                return call_chunk(index, name=item.get("name", ""), arguments=item.get("arguments", ""))
            case "response.function_call_arguments.delta":
                index = self._calls.get(event.get("item_id"), max(0, len(self._calls) - 1))
                return call_chunk(index, arguments=event["delta"])
            case "response.completed" | "response.incomplete" | "response":  # the last was not streamed
                return self._end(event.get("response", event)) | {"timings": event.get("timings")}
            case "response.failed" | "error":
                return {"error": event.get("response", event).get("error") or event}
        return event if event.get("error") else None

    def _end(self, response: Json) -> Json:
        counts = response.get("usage") or {}
        cached_tokens = (counts.get("input_tokens_details") or {}).get("cached_tokens")
        usage = chat_usage(counts.get("input_tokens"), cached_tokens, counts.get("output_tokens"))
        finish = "length" if response.get("status") == "incomplete" else "tool_calls" if self._calls else "stop"
        return {**chunk(finish=finish), "usage": usage}


RESPONSES = Protocol(
    name="responses",
    title="OpenAI Responses",
    path="/v1/responses",
    messages_key="input",
    system_key="instructions",
    limit_keys=("max_output_tokens",),
    to_chat=_to_chat,
    reader=_Reader,
    least_limit=3,  # SGLang takes 2 off
)
