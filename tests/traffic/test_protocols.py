import json

import pytest

from autotune.client.reply import Reply
from autotune.errors import InputError
from autotune.traffic.protocols import CHAT, MESSAGES, RESPONSES
from tests.traffic.support import SCHEMA, TOOLS, load, replayed

ARGUMENTS = '{"path": "a.py"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
# One request in each of the three protocols.
AS_CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Reading.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "x = 1"},
    ],
    "tools": TOOLS,
    "tool_choice": "required",
    "temperature": 0.6,
    "top_p": 0.9,
    "max_tokens": 300,
}
AS_MESSAGES = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Fix it."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "text", "text": "Reading."},
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a.py"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "x = 1"}]},
    ],
    "tools": [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}, {"type": "web_search"}],
    "tool_choice": {"type": "any"},
    "temperature": 0.6,
    "top_p": 0.9,
    "max_tokens": 300,
}
AS_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": "x = 1"},
    ],
    "tools": [{"type": "function", **TOOLS[0]["function"]}, {"type": "web_search"}],
    "tool_choice": "required",
    "temperature": 0.6,
    "top_p": 0.9,
    "max_output_tokens": 300,
}


def saved(folder, body):
    (folder / "request.json").write_text(json.dumps(body, indent=2))
    return load(folder / "request.json")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("body", "path"), [(AS_CHAT, None), (AS_MESSAGES, "/v1/messages"), (AS_RESPONSES, "/v1/responses")]
)
def test_a_saved_request_is_sent_whole_or_converted_and_what_that_loses_is_said(tmp_path, body, path, wrapped):
    whole = {**body, "model": "big", "stream": False}
    workload = saved(tmp_path, {"custom_id": "1", "body": whole} if wrapped else whole)
    (request,) = replayed(workload)
    assert (request.native and request.native.path, request.native_body, request.body) == (path, body, AS_CHAT)
    if path:
        assert request.native.fallback.endswith("without web_search tools")
        assert workload.about[-1].endswith("is not sent: web_search tools.")


def test_temperature_is_the_users_or_the_requests_own_or_absent(tmp_path):
    (request,) = replayed(saved(tmp_path, AS_MESSAGES), temperature=0.0)
    assert (request.body["temperature"], request.native_body["temperature"]) == (0, 0)
    (request,) = replayed(saved(tmp_path, {"model": "big", "input": "Hello"}))
    assert "temperature" not in request.native_body and "temperature" not in request.body
    assert request.messages == [{"role": "user", "content": "Hello"}]
    (request,) = replayed(saved(tmp_path, {"Prompt": "Hello", "temperature": "1", "topic": "greetings"}))
    assert request.fields == {"temperature": 1}


def test_tools_in_a_namespace_are_offered_too(tmp_path):
    tools = [{"type": "namespace", "name": "files", "tools": AS_RESPONSES["tools"][:1]}]
    (request,) = replayed(saved(tmp_path, {"input": "Hello", "tools": tools}))
    assert (request.fields["tools"], request.native_body["tools"]) == (TOOLS, tools)


def test_a_replay_has_the_server_call_no_other_and_says_so(tmp_path):
    tools = [{"type": "mcp", "server_url": "http://tools.invalid"}]
    workload = saved(tmp_path, {"input": "Hello", "tools": tools, "background": True})
    assert not replayed(workload)[0].native_body.keys() & {"tools", "background"}
    assert "Not replayed: background, tools on MCP servers." in workload.about


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"model": "big", "messages": "", "temperature": 0}, "not a list of messages"),
        ({**AS_CHAT, "max_tokens": "many"}, "max_tokens is 'many'"),
        ({**AS_CHAT, "temperature": "0,6"}, "temperature is not a number"),
        ({**AS_CHAT, "top_p": float("nan")}, "top_p is not a number"),
        ({**AS_MESSAGES, "tool_choice": "any"}, "not a request of Anthropic Messages"),
        ({"input": "Hello", "previous_response_id": "resp_1"}, "only the server kept"),
    ],
)
def test_a_bad_request_is_named_with_its_fix(tmp_path, body, words):
    with pytest.raises(InputError, match=words):
        saved(tmp_path, body)


MESSAGES_STREAM = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 90}}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}},
    {"type": "ping"},
    {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "name": "read", "input": {}}},
    {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": ARGUMENTS}},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 12}},
    {"type": "message_stop"},
]
USAGE = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 12}
RESPONSES_STREAM = [
    {"type": "response.created", "response": {"error": None}},
    {"type": "response.reasoning_text.delta", "delta": "Hm."},
    {"type": "response.output_item.added", "item": {"type": "function_call", "id": "f", "name": "read"}},
    {"type": "response.function_call_arguments.delta", "item_id": "f", "delta": ARGUMENTS},
    {"type": "response.completed", "response": {"status": "completed", "usage": USAGE}},
]


@pytest.mark.parametrize(("protocol", "events"), [(MESSAGES, MESSAGES_STREAM), (RESPONSES, RESPONSES_STREAM)])
def test_a_stream_reads_as_the_chat_that_it_stands_for(protocol, events):
    reply, read = Reply(started=0), protocol.reader()
    for event in events:
        reply.take(read(event) or {}, 1)
    assert (reply.fault, reply.finish, reply.text) == (None, "tool_calls", f"Hm.read({ARGUMENTS})")
    assert (reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens) == (100, 90, 12)
    assert read({"type": "error", "error": {"message": "Overloaded"}}) == {"error": {"message": "Overloaded"}}


def test_a_lowered_limit_leaves_no_field_that_a_server_refuses_above_it():
    body = {"thinking": {"type": "enabled", "budget_tokens": 2000, "display": "omitted"}}
    assert MESSAGES.with_limit(body, 2000)["thinking"] == {"type": "adaptive", "display": "omitted"}
    assert MESSAGES.with_limit(body, 2001) == {**body, "max_tokens": 2001}
    assert CHAT.with_limit({"min_tokens": 500}, 64) == {"min_tokens": 64, "max_tokens": 64}


@pytest.mark.parametrize(("protocol", "role"), [(MESSAGES, "system"), (RESPONSES, "developer")])
def test_a_converted_request_has_a_system_message_only_at_its_start(protocol, role):
    roles = (role, "user", role, "assistant", role, "user", "assistant", "user")
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    chat = protocol.to_chat({protocol.system_key: "Be brief."}, messages, set())["messages"]
    assert [message["role"] for message in chat] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert [message["content"] for message in chat] == ["Be brief.\n0", "1\n2", "3", "4\n5", "6", "7"]
