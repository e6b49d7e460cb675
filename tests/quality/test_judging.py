# ruff: noqa: RUF001
import json
import random
import textwrap
from pathlib import Path

import pytest

from autotune.client import text
from autotune.client.reply import Reply
from autotune.client.symptoms import symptom
from autotune.speed.judging import flaw_of

OPENING = "The seasons change because the axis of the Earth is tilted. "
TOOL = {
    "type": "function",
    "function": {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
}


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ("!!!!", "turn to !!!!"),
        (OPENING + "!" * 9, "turn to !!!!"),
        (OPENING + "!" * 40 + " and so on", "turn to !!!!"),
        ("\n\n \n", "run on in whitespace"),
        ('{"city":' + " \n" * 20, "run on in whitespace"),
        (OPENING * 2 + "\n" * 40 + "So", "run on in whitespace"),
        (OPENING + "\t" * 500, "run on in whitespace"),
        (OPENING + "It is what it is. " * 6, "end in a loop"),
        ("the the " * 9 + "th", "end in a loop"),
        ("0" * 30, "end in a loop"),
        (OPENING + "the " * 14 + text.prose("after", 300), "stutter"),
        (OPENING + "\ufffd the\ufffd\ufffd of", "hold stray characters"),
        (OPENING + "\x00", "hold stray characters"),
        ("@$%&^?@!$%^&a@$?%&^@$", "hold stray characters"),
        (OPENING + "<|im_end|><|im_start|>user", "leak special tokens"),
        (OPENING + "<｜end▁of▁sentence｜>", "leak special tokens"),
        ("TheĠseasonsĠchangeĠbecause", "leak special tokens"),
        (OPENING + "This is the原因 of it.", "mix in a word of another script"),
        (OPENING + "это потому что земля наклонена", "slip into another script"),
        (OPENING * 9 + "ع of 한 in ก", "slip into another script"),
    ],
)
def test_a_broken_reply_is_named_for_how_it_is_broken(reply, kind):
    assert symptom(reply, "Why do the seasons change?") == kind


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("", "Yes."),
        ("", "\n\nYes"),
        ("", "Wow!!! Café — 12 °C ☀ 🎉🎉, naïve Việt Nam"),
        ("", "With θ = π/4, ∑ xᵢ² ≤ ℝ and 𝑥 → ∞ in 5 µm, so \\frac{a^2}{b_1} \\cdot $x$."),
        ("", "Bi Sheng (毕昇) made movable type, and 活字 is its name."),
        ("", "| Name | Size |\n|" + "-" * 60 + "|" + "-" * 70),
        ("", "| a | b |\n|---|---|\n| 1 |" + " " * 90 + "|\n" + "| - " * 14),
        ("", "# " + "=" * 78 + "\nclass Tide:\n" + " " * 4),
        ("", "┌" + "─" * 40 + "┐\n│ menu │\n└" + "─" * 40),
        ("", "board = " + json.dumps([[0] * 8] * 8)),
        ("", json.dumps({"rows": [{"id": n, "tags": [], "note": None} for n in range(12)]}, indent=8)),
        ("", 'assert slug("Привет мир") == slug(\'你好世界\') != slug("안녕하세요")'),
        ("", r"Use ^(?=.*[A-Z])(?=.*\d)[\w@$!%*?&]{8,}$ for that."),
        ("", "let ids = rows |> List.map id <|> []; <s>old</s>"),
        ("", 'stop = ["<|im_end|>"]  # or `<|eot_id|>`'),
        ("", "A character cut by the limit: \ufffd"),
        ("为什么会有四季？", "四季的变化是因为地轴倾斜，用Python也可以算出太阳高度角。"),
        ("季節はなぜ変わるの？", "地軸が傾いているからです。コンピューターで計算できます。"),
        ("Почему меняются времена года?", "Потому что ось Земли наклонена к плоскости орбиты."),
        ("لماذا تتغير الفصول؟", "تتغير الفصول بسبب ميل محور الأرض."),
        ("Answer in Japanese: why?", "地軸が傾いているからです。とても簡単です。"),
        ("把这句话翻译成俄语：地轴是倾斜的。", "Ось Земли наклонена к плоскости орбиты."),
        ("What does <|im_end|> mean?", "<|im_end|> ends a turn."),
        ("Copy this: " + "tick tock " * 30, "tick tock " * 30),
    ],
)
def test_a_sound_reply_shows_no_symptom(prompt, reply):
    assert symptom(reply, prompt) is None


def test_code_and_prose_show_no_symptom_wherever_a_token_limit_cuts_them():
    chance = random.Random(0)
    sources = [Path(module.__file__).read_text(encoding="utf-8") for module in (json, random, textwrap)]
    for source in [*sources, text.prose("a", 9000), text.code("a", 9000)]:
        for _ in range(60):
            start = source.index("\n", chance.randrange(len(source) - 2000))
            reply = source[start:].lstrip()[: chance.randrange(60, 1600)]
            assert symptom(reply) is None, reply


def replied(content="", finish="stop", call=None):
    reply = Reply(started=0.0, usage={"completion_tokens": 9})
    calls = [{"function": dict(zip(("name", "arguments"), call, strict=True))}] if call else []
    reply.take({"choices": [{"delta": {"content": content, "tool_calls": calls}, "finish_reason": finish}]}, 1.0)
    return reply


@pytest.mark.parametrize(
    ("reply", "fields", "words"),
    [
        (replied(call=("read", '{"path": "a.py"}')), {"tools": [TOOL]}, None),
        (replied(call=("write", "{}")), {"tools": [TOOL]}, "not offered"),
        (replied(call=("read", '{"path": 3}')), {"tools": [TOOL]}, "schema"),
        (replied(call=("read", '{"path": "a'), finish="length"), {"tools": [TOOL]}, None),
        (replied(call=("read", '{"path": "a'), finish="tool_calls"), {"tools": [TOOL], "max_tokens": 9}, None),
        (replied(call=("read", '{"path": "a'), finish="tool_calls"), {"tools": [TOOL], "max_tokens": 90}, "no JSON"),
        (replied('<tool_call>{"name": "read"}'), {"tools": [TOOL]}, "as text"),
        (replied('I will read it.\n<tool_call>{"name": "read"}'), {"tools": [TOOL]}, "as text"),
        (replied("The parser looks for `<tool_call>`."), {"tools": [TOOL]}, None),
        (replied(finish="length"), {"tools": [TOOL]}, None),
        (replied("\n\n", "length"), {"tools": [TOOL]}, None),
        (replied("\n" * 9, "length"), {"tools": [TOOL]}, "whitespace"),
        (replied(), {}, "empty"),
        (replied("\n"), {}, "empty"),
        (replied("Sure."), {"response_format": {"type": "json_object"}}, "JSON"),
        (replied("Done.<|im_end|>", "length"), {"ignore_eos": True}, None),
        (replied("!" * 20, "length"), {"ignore_eos": True}, "!!!!"),
    ],
)
def test_a_reply_is_judged_by_what_its_request_asked_for(reply, fields, words):
    flaw = flaw_of(reply, {"messages": [{"role": "user", "content": "Open it."}], **fields})
    assert words in flaw if words else flaw is None
