"""Anthropic Messages, which Claude Code speaks."""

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

# Claude Code opens its system text with this line, which differs in each request and would defeat a prefix cache.
BILLING_LINE = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ENDS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


def _to_chat(fields: Json, messages: list[Json], lost: set[str]) -> Json:
    rest = dict(fields)
    body = {key: rest.pop(key) for key in SAMPLING if key in rest}
    converted = _system(rest.pop("system", None), lost)
    for message in messages:
        converted += _messages(message, lost)
    if "stop_sequences" in rest:
        body["stop"] = rest.pop("stop_sequences")
    if thinking := rest.pop("thinking", None):
        switch = {"enable_thinking": thinking.get("type") != "disabled"}
        body["chat_template_kwargs"] = switch | body.get("chat_template_kwargs", {})
        lost.update(f"thinking.{key}" for key in thinking.keys() - {"type"})
    if tools := _tools(rest.pop("tools", []), lost):
        body |= {"tools": tools, **_choice(rest.pop("tool_choice", {}))}
    lost.update(rest)
    return {**body, "messages": system_first(converted)}


def _system(system: object, lost: set[str]) -> list[Json]:
    kept = [block for block in blocks(system) if not block.get("text", "").startswith(BILLING_LINE)]
    if len(kept) < len(blocks(system)):
        lost.add(BILLING_LINE)
    return [{"role": "system", "content": chat_content(_parts(kept, lost))}] if kept else []


def _messages(message: Json, lost: set[str]) -> list[Json]:
    """Convert one message into the results of its tools, which are messages of their own in a chat, and the rest."""
    results, shown, turn = [], [], {"role": message["role"]}
    for block in blocks(message.get("content")):
        match block.get("type"):
            case "tool_result":
                parts = _parts(blocks(block.get("content")), lost)
                words = chat_content([part for part in parts if part["type"] == "text"])
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": words})
                shown += [part for part in parts if part["type"] != "text"]  # a tool's message holds no picture
            case "tool_use":
                arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
                turn.setdefault("tool_calls", []).append(chat_call(block.get("id"), block.get("name"), arguments))
            case "thinking":
                turn["reasoning_content"] = turn.get("reasoning_content", "") + block.get("thinking", "")
            case _:
                shown += _parts([block], lost)
    return [*results, {**turn, "content": chat_content(shown)}] if shown or not results else results


def _parts(content: list[Json], lost: set[str]) -> list[Json]:
    parts: list[Json] = []
    for block in content:
        source = block.get("source") or {}
        if block.get("type") == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block.get("type") == "image" and source.get("type") in ("url", "base64"):
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif source.get("type") == "text":
            parts.append({"type": "text", "text": source["data"]})
        else:
            lost.add(f"{block.get('type')} blocks")
    return parts


def _tools(tools: list[Json], lost: set[str]) -> list[Json]:
    lost.update(f"{tool.get('type')} tools" for tool in tools if "input_schema" not in tool)
    return [chat_tool(tool, tool["input_schema"]) for tool in tools if "input_schema" in tool]


def _choice(choice: Json) -> Json:
    fields: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if choice.get("type") == "tool":
        fields["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif choice:
        fields["tool_choice"] = _CHOICES[choice["type"]]
    return fields


class _Reader:
    """Reads one reply. The counts of its prompt come first and those of its text last, so they are gathered."""

    def __init__(self) -> None:
        self._counts: Json = {}

    def __call__(self, event: Json) -> Json | None:
        block, delta = event.get("content_block") or {}, event.get("delta") or {}
        match event.get("type"):
            case "message_start":
                self._count(event["message"])
                return chunk()
            case "content_block_start" if block.get("type") == "tool_use":
                arguments = json.dumps(block["input"]) if block.get("input") else ""
                return call_chunk(event["index"], name=block.get("name", ""), arguments=arguments)
            case "content_block_delta" if "partial_json" in delta:
                return call_chunk(event["index"], arguments=delta["partial_json"])
            case "content_block_delta":
                return chunk(content=delta.get("text"), reasoning_content=delta.get("thinking"))
            case "message_delta" | "message":  # the latter is a reply that was not streamed
                end = (delta or event).get("stop_reason") or ""
                words = "".join(part.get("text", "") for part in blocks(event.get("content")))
                return {**chunk(finish=_ENDS.get(end, end), content=words), "usage": self._count(event)}
            case "error":
                return {"error": event.get("error") or event}
        return event if "error" in event else None

    def _count(self, holder: Json) -> Json:
        self._counts |= {key: count for key, count in (holder.get("usage") or {}).items() if count is not None}
        kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")  # none includes another
        prompt_tokens = sum(self._counts.get(kind, 0) for kind in kinds)
        return chat_usage(prompt_tokens, self._counts.get("cache_read_input_tokens"), self._counts.get("output_tokens"))


MESSAGES = Protocol(
    name="messages",
    title="Anthropic Messages",
    path="/v1/messages",
    messages_key="messages",
    system_key="system",
    limit_keys=("max_tokens",),
    to_chat=_to_chat,
    reader=_Reader,
)
