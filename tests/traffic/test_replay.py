import base64
import json
import random
import re
from dataclasses import asdict, replace

import pytest

from autotune.cells import named_cells
from autotune.client import text
from autotune.errors import InputError
from autotune.records import ProbeOptions
from autotune.traffic import calls, entries, prompts
from autotune.traffic.protocols import CHAT, MESSAGES
from autotune.traffic.recording import Writer
from autotune.traffic.replay import contexts
from autotune.traffic.request_log import Exchange, RequestLog
from tests.traffic.support import TOOLS, agent_turns, load, replayed, script, write


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """Three long conversations side by side, and then many short ones with a system text of another size."""
    path = tmp_path_factory.mktemp("traffic") / "day.jsonl"
    exchanges = [
        turn for at, turns in enumerate((90, 70, 60)) for turn in agent_turns(f"long{at}", turns, start=at / 9)
    ]
    for at in range(30):
        exchanges += agent_turns(f"short{at}", 1 + at % 3, start=400 + 20 * at, system_chars=100)
    return path, write(path, exchanges), load(path)


def test_the_file_holds_each_text_once_and_gives_every_request_back(day):
    path, log, workload = day
    sent = [entry.exchange for entry in log.entries]
    assert path.stat().st_size < sum(len(json.dumps(exchange.messages)) for exchange in sent) / 15
    recorded = {json.dumps(exchange.messages) for exchange in sent}
    requests = replayed(workload)
    assert len(requests) > 200
    for request in requests:
        assert re.sub(r"\[\w{5}\] ", "", json.dumps(request.messages)) in recorded
        assert (request.fields, request.max_tokens) == ({"tools": TOOLS, "temperature": 0.7}, 66)


def test_the_traffic_is_described_and_replayed_at_its_own_concurrency(day):
    workload = day[2]
    assert workload.about[0] == "280 turns in 33 conversations, in Chat Completions; 280 with tools."
    assert "Usual concurrency: 3 requests at a time, and 3 at most." in workload.about
    assert [cell.concurrency for cell in named_cells(ProbeOptions((workload,)))] == [3]
    assert [cell.concurrency for cell in named_cells(ProbeOptions((load(day[0], concurrency=8),)))] == [8]


def figures(workload, numbers, *, salted, **options):
    """The share of prompt text that a server's cache would serve to the timed turns, and their mean size."""
    cache, served, sizes = prompts.Cache(), 0, []
    for number in numbers:
        cache = prompts.Cache() if salted else cache
        for request in script(workload, **options).conversation(number):
            parts = prompts.parts(CHAT, request.fields, request.messages)
            if request.timed:
                served += cache.held_chars(parts)
                sizes.append(sum(part.chars for part in parts))
            cache.add(parts)
    return served / sum(sizes), sum(sizes) / len(sizes)


@pytest.mark.parametrize("salted", [True, False])
def test_the_start_of_each_half_has_the_days_sizes_and_cache_hits(day, salted):
    _, log, workload = day
    chars = sum(entry.chars for entry in log.entries)
    share = sum(entry.cacheable_chars for entry in log.entries) / chars
    middle = len(workload.prompts) // 2
    for numbers in (range(4), range(middle, middle + 4), range(len(workload.prompts), len(workload.prompts) + 4)):
        hits, size = figures(workload, numbers, salted=salted)
        assert hits == pytest.approx(share, abs=0.015)
        assert size == pytest.approx(chars / len(log.entries), rel=0.15)
    names = [conversation.name for conversation in workload.prompts]
    assert not set(names[:middle]) & set(names[middle:])
    assert len(contexts(workload)) == middle


def test_one_long_conversation_is_shared_out_and_that_is_said(tmp_path):
    write(tmp_path / "one.jsonl", agent_turns("one", 64, result_chars=300))
    workload = load(tmp_path / "one.jsonl")
    assert len(replayed(workload)) == 64
    assert "the same conversations, for lack of others" in " ".join(workload.about)
    assert figures(workload, range(len(workload.prompts)), salted=False)[0] < 0.98


@pytest.mark.parametrize(
    ("turns", "windows", "words"),
    [
        ((40, 2, 2), 7, "The search replays up to 44 turns. That is too little to keep any back"),
        ((48, 2, 2, 2), 9, "from the same conversations"),
        ((2,) * 8, 8, "from other conversations"),
    ],
)
def test_the_plan_promises_new_text_only_if_a_study_can_keep_some_back(tmp_path, turns, windows, words):
    talks = [agent_turns(f"talk{at}", count, start=200 * at) for at, count in enumerate(turns)]
    write(tmp_path / "short.jsonl", [turn for talk in talks for turn in talk])
    workload = load(tmp_path / "short.jsonl")
    assert (len(workload.prompts), len(replayed(workload))) == (windows, sum(turns))
    assert words in " ".join(workload.about)


def test_a_turn_with_no_count_of_hits_had_none_if_other_turns_have_counts(tmp_path):
    cold, warm = (replace(turn, prompt_tokens=1000) for turn in agent_turns("one", 2))
    write(tmp_path / "a.jsonl", [cold, replace(warm, cached_tokens=900)])
    assert "could serve 45% of the prompt tokens, and the server's did serve 45%" in " ".join(
        load(tmp_path / "a.jsonl").about
    )


@pytest.mark.parametrize(("cached_tokens", "timed"), [(139, [True, False, True]), (100, [True, True])])
def test_the_recorded_reply_is_put_in_the_cache_only_if_the_server_had_it_there(tmp_path, cached_tokens, timed):
    question, answer = text.prose("question", 400), text.prose("answer", 160)
    first = Exchange(CHAT, {}, [{"role": "user", "content": question}], 1.8e9, 1, prompt_tokens=100, reply_tokens=40)
    messages = [*first.messages, {"role": "assistant", "content": answer}, {"role": "user", "content": "And then?"}]
    write(tmp_path / "a.jsonl", [first, replace(first, messages=messages, at=2e9, cached_tokens=cached_tokens)])
    requests = script(load(tmp_path / "a.jsonl")).conversation(0)
    assert [request.timed for request in requests] == timed
    for primer in (request for request in requests if not request.timed):
        assert ([message["content"] for message in primer.messages], primer.max_tokens) == ([question, answer, "."], 1)


def test_text_that_the_server_had_cached_before_the_recording_is_put_in_the_cache(tmp_path):
    (turn,) = agent_turns("one", 1)
    write(tmp_path / "a.jsonl", [replace(turn, prompt_tokens=1000, cached_tokens=800)])
    assert figures(load(tmp_path / "a.jsonl"), [0], salted=False)[0] == pytest.approx(0.8, abs=0.03)


def test_a_conversation_is_followed_through_what_agents_change():
    def said(turn, side):
        return {"role": side, "content": text.prose(f"{side}{turn}", 300)}

    def history(turns):
        return [said(turn, side) for turn in range(turns) for side in ("assistant", "user")][1:]

    def marked(messages):
        block = {"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}
        return [*messages[:-1], {"role": "user", "content": [block]}]

    def system(words):
        return {"system": [{"type": "text", "text": line} for line in (words, "Be brief.")]}

    log = RequestLog()
    entries = [
        log.add(Exchange(MESSAGES, fields, messages))
        for fields, messages in [
            (system("x-anthropic-billing-header: 1"), marked(history(1))),
            (system("x-anthropic-billing-header: 2"), marked(history(2))),
            (system("It is noon."), history(3)),
            (system("It is noon."), history(4)[2:]),  # the oldest turn is trimmed
            (system("It is noon."), [said(9, "user")]),
        ]
    ]
    assert [entry.conversation for entry in entries] == [1, 1, 1, 1, 2]
    assert [entry.cacheable_chars for entry in entries[:3]] == [0, entries[0].chars, 0]


def test_lines_that_build_on_a_deleted_one_are_counted(tmp_path):
    path = tmp_path / "day.jsonl"
    write(path, agent_turns("one", 4))
    lines = path.read_text().splitlines()
    path.write_text("\r\n".join([lines[0], *lines[2:]]), encoding="utf-16")
    assert "Left out: 2 requests built on a line that is gone." in load(path).about


@pytest.mark.parametrize("seconds", ["NaN", "Infinity", "null"])
def test_a_line_whose_time_is_no_number_is_counted_as_damaged(tmp_path, seconds):
    path = tmp_path / "day.jsonl"
    write(path, agent_turns("one", 2))
    path.write_text(f'"seconds":{seconds}'.join(path.read_text().rsplit('"seconds":2.0', 1)))
    assert "Left out: 1 request on a line that is cut short or damaged." in load(path).about


def test_secrets_in_prompts_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    secrets = ["from-the-environment", "hf_" + "a" * 30, "AKIA" + "B" * 16, "correcthorse", "s3cr3t-42", "MIIEvQIBADAN"]
    file = (
        f"{secrets[0]} {secrets[1]} {secrets[2]}\nDB_PASSWORD={secrets[3]}\n  api_key: {secrets[4]}\n"
        f"-----BEGIN RSA PRIVATE KEY-----\n{secrets[5]}\n-----END RSA PRIVATE KEY-----\n"
    )
    code = "token = lexer.next_token()\nmax_tokens=100000\npassword: Optional[str]\nsort(key=lambda x: x)"
    for name, settings in (("plain", {}), ("request", {"model": "big"})):
        (tmp_path / name).write_text(json.dumps({"messages": [{"role": "user", "content": file + code}], **settings}))
        workload = load(tmp_path / name)
        assert [secret for secret in secrets if secret in json.dumps(asdict(workload))] == []
        assert replayed(workload)[0].messages[0]["content"].endswith(code)


def test_each_image_is_stored_once_and_sent_whole(tmp_path):
    data = [base64.b64encode(random.Random(at).randbytes(30_000)).decode() + "/AKIA" + "B" * 16 for at in range(4)]
    messages, exchanges = [], []
    for at in range(20):
        shown = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data[at % 4]}}
        messages = [*messages, {"role": "user", "content": [{"type": "text", "text": f"Step {at}"}, shown]}]
        exchanges.append(Exchange(MESSAGES, {}, messages, 1.8e9 + at, 0.5))
        messages = [*messages, {"role": "assistant", "content": "Clicked."}]
    write(tmp_path / "a.jsonl", exchanges)
    workload = load(tmp_path / "a.jsonl")
    stored, last = json.dumps(asdict(workload)), replayed(workload)[-1]
    assert workload.has_images and [stored.count(image) for image in data] == [1] * 4
    assert (last.native_body["messages"], last.origin) == (exchanges[-1].messages, "line 20")
    assert last.messages[0]["content"][1]["image_url"]["url"] == f"data:image/png;base64,{data[0]}"


def test_a_long_conversation_is_read_with_work_in_proportion_to_its_turns(tmp_path, monkeypatch):
    written = write(tmp_path / "a.jsonl", agent_turns("one", 100, result_chars=40))
    made, usual = [], prompts.Part
    monkeypatch.setattr(prompts, "Part", lambda *given: made.append(None) or usual(*given))
    assert read_log(tmp_path / "a.jsonl") == [
        (one.conversation, one.parts, one.cacheable_chars) for one in written.entries
    ]
    assert len(made) < 10 * 100


def read_log(path):
    writer = Writer(path)
    writer.close()
    return [(one.conversation, one.parts, one.cacheable_chars) for one in writer.log.entries]


def test_a_large_list_is_streamed_and_its_odd_entries_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_LIMIT_BYTES", 1000)
    sound = {"conversations": [{"from": "human", "value": "Café?"}, {"from": "bing", "value": "Yes"}]}
    odd = [{"conversations": []}, {"conversations": [{"from": "human", "value": None}]}]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps(odd + [sound] * 3000, indent=1)[:-30], encoding="utf-8-sig")  # its end is never read
    workload = load(path)
    assert {prompt.messages[0]["content"] for prompt in workload.prompts} == {"Café?"}
    assert workload.about == (
        "998 prompts, each sent as one turn.",
        "Only the first 1,000 entries of the file are used.",
        "Left out: 2 with no usable message from the user.",
    )
    path.write_text(json.dumps([sound] * 20)[:-30])
    with pytest.raises(InputError, match="entry 20 is not valid JSON"):
        load(path)


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("read", '{"path": "a"}', None),
        ("raed", '{"path": "a"}', calls.NOT_OFFERED),
        ("read", '{"path": ', calls.NOT_JSON),
        ("read", '["a"]', calls.NOT_JSON),
        ("read", '{"path": 1}', calls.OFF_SCHEMA),
        ("read", "", calls.OFF_SCHEMA),
        ("miswritten", "{}", None),
        ("elsewhere", "{}", None),
    ],
)
def test_a_call_must_fit_a_tool_that_was_offered(name, arguments, fault):
    unusable = {"miswritten": {"type": "dict"}, "elsewhere": {"$ref": "other.json"}}
    tools = [*TOOLS, *({"function": {"name": key, "parameters": schema}} for key, schema in unusable.items())]
    assert calls.call_fault(tools, name, arguments) == fault
