"""The ways in which engines tell the likeliest next tokens at places in a text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autotune.client.http import CHAT, NO_THINKING, Client, user
from autotune.quality.suites.divergence import KEPT_TOKENS, WHOLE_TEXT_METHODS, Top

_COMPLETIONS = "/v1/completions"
_MOST_LISTED = 20  # vLLM's limit
_ABSENT = (TypeError, LookupError, AttributeError, ValueError, OverflowError)  # logprobs are missing in many ways

Listed = Iterable[tuple[object, float]]


async def whole_text(client: Client, text: str, method: str) -> list[Top]:
    """Read every position but the first with one request. Returns nothing if the server lacks `method`."""
    vllm, _ = WHOLE_TEXT_METHODS
    if method == vllm:
        page = await client.complete(_COMPLETIONS, {"prompt": text, "max_tokens": 1, "prompt_logprobs": KEPT_TOKENS})
        return _tops(lambda: [_vllm_row(row) for row in page["choices"][0]["prompt_logprobs"][1:]])
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": KEPT_TOKENS}
    sampling = {"max_new_tokens": 1, "temperature": 0}
    page = await client.complete("/generate", {"text": text, "sampling_params": sampling, **asked}, as_it_is=True)
    return _tops(lambda: [_sglang_row(row) for row in page["meta_info"]["input_top_logprobs"][1:]])


async def next_tokens(client: Client, prefixes: Sequence[str], method: str) -> list[Top]:
    """Read the token after each prefix with a one-token request, which is never drafted. Stops if the first fails."""
    tops: list[Top] = []
    for prefix in prefixes:
        tops.append(await _next_token(client, prefix, method))
        if not tops[0]:
            return []
    return tops


async def _next_token(client: Client, prefix: str, method: str) -> Top:
    if method == "completion":
        page = await client.complete(_COMPLETIONS, {"prompt": prefix, "max_tokens": 1, "logprobs": _MOST_LISTED})
    else:
        messages = user(f"Reply with only the words that come next.\n\n{prefix}")
        fields = {"max_tokens": 1, "logprobs": True, "top_logprobs": _MOST_LISTED, **NO_THINKING}
        page = await client.complete(CHAT, {"messages": messages, **fields})
    return next(iter(_tops(lambda: [_openai_row(page["choices"][0]["logprobs"])])), {})


def _vllm_row(row: Any) -> Listed:
    return [(token, entry["logprob"]) for token, entry in (row or {}).items()]


def _sglang_row(row: Any) -> Listed:
    return [(token, logprob) for logprob, token, *_ in row or ()]


def _openai_row(logprobs: Any) -> Listed:
    if logprobs.get("content"):
        return [(entry["token"], entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]]
    return list(logprobs["top_logprobs"][0].items())


def _tops(rows: Callable[[], list[Listed]]) -> list[Top]:
    try:
        tops = [_real(row) for row in rows()]
    except _ABSENT:
        return []
    return tops if any(tops) else []


def _real(listed: Listed) -> Top:
    """Return the logprobs if they can be a distribution. A lone 0.0 looks like certainty, but is a placeholder."""
    shares: dict[str, float] = {}
    for token, value in listed:  # tokens that are part of a character read alike
        shares[str(token)] = shares.get(str(token), 0.0) + math.exp(value)
    kept = {token: round(math.log(share), 6) for token, share in shares.items() if share > 0}
    return kept if len(kept) >= 2 and sum(shares.values()) <= 1.02 else {}
