"""A fake model that reads its prompt: it recalls, edits, calls tools and writes JSON, or else rambles."""

import base64
import functools
import json
import math
import random
import re
import zlib
from dataclasses import dataclass

_TOKEN = re.compile(r"\s*\w{1,6}|\s*[^\w\s]|\s+")
_WORDS = """the a of and to in that it with as for on was by at from this not or but they we can will when more time
water light stone river market paper garden winter engine bridge letter forest island window school reason
moves keeps turns holds finds makes takes shows grows falls opens brings small early quiet plain heavy warm
often never later again slowly north south under over near each other few many""".split()  # noqa: SIM905
_PAIR = re.compile(r'(\w+) (?:is )?(?:"([^"]*)"|(\d+)\b)')
JUNK = {
    "stray": ["\ufffd", "\u0416", " of", "\u4e2d", "#", "\u0e01", "\ufffd", "\u05d0"],
    "!!!!": ["!"],
    "whitespace": ["\n", "  ", "\n"],
    "special": [" the", "<|im_start|>", " user", " and", "<|endoftext|>"],
}


@dataclass
class Answer:
    tokens: list
    kind: str = "prose"
    tool: str | None = None  # the tokens are then its arguments


def tokenize(text):
    return _TOKEN.findall(text)


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images(request):
    contents = [
        message["content"] for message in request.get("messages", ()) if isinstance(message.get("content"), list)
    ]
    return [part["image_url"]["url"] for content in contents for part in content if "image_url" in part]


def render(request):
    """The prompt as a chat template would lay it out."""
    if "messages" not in request:
        return request.get("prompt") or request["text"]
    tools = json.dumps(request["tools"]) if request.get("tools") else ""
    return tools + "".join(f"<{m['role']}>{text_of(m)}\n" for m in request["messages"]) + "<assistant>"


def prose(seed, length):
    words = random.Random(zlib.crc32(seed.encode())).choices(_WORDS, k=length)
    return ["." if index % 13 == 12 else f" {word}" for index, word in enumerate(words)]


def answer(request, behaviour, *, stale_cache):
    prompt = render(request)
    last = text_of(request["messages"][-1]) if "messages" in request else prompt
    return _broken(request, last, behaviour) or _sound(request, prompt, last, behaviour, stale_cache)


def _broken(request, last, behaviour):
    if behaviour.loops:
        return Answer([" the", " same", " again"] * (behaviour.reply_tokens // 3))
    if behaviour.garbage:
        return Answer(random.Random(0).choices("\ufffd\u0416\u4e2d#@\x07~\u0e01|", k=behaviour.reply_tokens))
    if behaviour.junk:
        return Answer(JUNK[behaviour.junk] * behaviour.reply_tokens)
    if behaviour.doubled_brace and "JSON object" in last:
        return Answer(tokenize("{" + json.dumps(_pairs(last))))
    if behaviour.schema_whitespace and request.get("response_format"):
        return Answer(["{", *JUNK["whitespace"] * behaviour.reply_tokens])
    return None


def _sound(request, prompt, last, behaviour, stale_cache):
    if images(request) and "What colour" in last:
        png = base64.b64decode(images(request)[0].partition(",")[2])
        pixel = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])[1:4]
        return Answer(tokenize(f"It is {('red', 'green', 'blue')[pixel.index(max(pixel))]}."))
    if known := next((reply for cue, reply in behaviour.answers.items() if cue in last), None):
        return Answer(tokenize(known))
    if request.get("tools") and behaviour.tools and request["messages"][-1]["role"] == "user":
        return _call(request["tools"], last, behaviour)
    if asked := re.search(r"What is the (access code of [^?]+)\?", last):
        fact = re.search(re.escape(asked[1]) + r" is ([\w-]+)", prompt)
        return Answer(
            tokenize(f"It is {fact[1] if fact and not (stale_cache or behaviour.forgets) else 'not mentioned'}.")
        )
    if (edit := re.search(r"[Rr]ename `(\w+)` to `(\w+)`", last)) and "```" in last:
        code = last.split("```")[-2].replace(edit[1], edit[2])
        code = re.sub(r"\n.*return.*", "", code) if behaviour.copy_damage else code
        return Answer(tokenize(f"```{code}```"), "copy")
    if request.get("response_format"):
        return Answer(tokenize(json.dumps(_pairs(last))))
    if "JSON object" in last:
        return Answer(tokenize(json.dumps(_pairs(last))[: -1 if behaviour.json_damage else None]))
    length = 20 if request.get("tools") else behaviour.reply_tokens
    return Answer(prose(last, min(length, request.get("max_tokens") or length) + 1))


def _pairs(text):
    return {name: int(number) if number else quoted for name, quoted, number in _PAIR.findall(text)}


def _call(tools, last, behaviour):
    """Call the tool that shares most words with the question; an argument not spelt out is its last proper noun."""
    words = set(re.findall(r"[a-z]+", last.lower()))
    function = max((tool["function"] for tool in tools), key=lambda f: len(words & set(f["name"].split("_"))))
    given, noun = _pairs(last), (re.findall(r"[A-Z]\w+", last) or ["it"])[-1]
    arguments = {name: given.get(name, noun) for name in function.get("parameters", {}).get("required", ())}
    if behaviour.tool_damage:
        arguments = {name: str(value)[:-2] for name, value in arguments.items()}
    return Answer(tokenize(json.dumps(arguments)), tool=function["name"])


def prompt_logprobs(tokens, count, shift):
    """For each token but the first, the likeliest ids after those before it."""
    rows, context = [None], 0
    for token in tokens[:-1]:
        context = zlib.crc32(token.encode(), context)
        rows.append(_top_ids(context % 499, count, shift))
    return rows


@functools.cache
def _top_ids(context, count, shift):
    return {_WORDS.index(word.strip()): value for word, value in top_logprobs(str(context), count, shift).items()}


def top_logprobs(context, count, shift):
    """The likeliest next tokens: the same for the same context, and moved by `shift`."""
    chance = random.Random(zlib.crc32(context.encode()))
    words = chance.sample(_WORDS, 24)
    logits = {f" {word}": -0.35 * rank + shift * chance.gauss(0, 1) for rank, word in enumerate(words)}
    total = math.log(sum(map(math.exp, logits.values())))
    return {token: logit - total for token, logit in sorted(logits.items(), key=lambda pair: -pair[1])[:count]}
