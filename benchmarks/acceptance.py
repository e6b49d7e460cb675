"""Compare a server's tokens per step at one stream and in a wide batch, on the same conversations.

    python benchmarks/acceptance.py URL [--conversations 8] [--streams 8] [--reply-tokens 64]

The server must speculate and have no other clients. SGLang needs --enable-metrics. Replies are greedy, so that the two
passes differ only in their width. Nothing is timed, so the machine need not be quiet. A drafter that remembers earlier
replies (llama.cpp's ngram-mod, SGLang's NGRAM, suffix decoding) has seen them all by the second pass: for those, give
--wide-url a second server with the same settings.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from autotune.client import text
from autotune.engines import read_counters
from autotune.speed import subjects

CODE_CHARACTERS = 350


def prompt(number):
    """Return a request to edit code, whose reply repeats its prompt, or else a question, whose reply does not."""
    if number % 2:
        return subjects.question(number)
    return text.edit_request(text.code(f"code-{number}", CODE_CHARACTERS, varied=True))


def run_pass(url, prompts, streams, reply_tokens):
    """Return the replies' texts, and the tokens and forward passes that they took in all."""
    key = os.environ.get("OPENAI_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), headers=headers, timeout=600) as client:
        model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]

        def ask(content):
            body = {"model": model, "messages": [{"role": "user", "content": content}]}
            body |= {"max_tokens": reply_tokens, "temperature": 0}
            # llama.cpp may drop a connection that is used again.
            reply = client.post("/v1/chat/completions", json=body, headers={"Connection": "close"})
            return reply.raise_for_status().json()

        before = read_counters(client.get("/metrics").text).accepted_tokens
        with ThreadPoolExecutor(streams) as pool:
            replies = list(pool.map(ask, prompts))
        after = read_counters(client.get("/metrics").text).accepted_tokens
    if "timings" in replies[0]:  # llama.cpp counts for each reply
        accepted = sum(reply["timings"].get("draft_n_accepted", 0) for reply in replies)
    else:
        accepted = (after or 0) - (before or 0)
    if not accepted:
        sys.exit(f"{url} reports no accepted drafts at {streams} streams.")
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return [reply["choices"][0]["message"] for reply in replies], tokens, tokens - accepted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--wide-url")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--reply-tokens", type=int, default=64)
    options = parser.parse_args()
    prompts = [prompt(number) for number in range(options.conversations)]
    passes = []
    for url, streams in ((options.url, 1), (options.wide_url or options.url, options.streams)):
        replies, tokens, steps = run_pass(url, prompts, streams, options.reply_tokens)
        print(f"{streams} at once: {tokens} tokens in {steps} steps, {tokens / steps:.3f} a step", flush=True)
        passes.append(replies)
    same = sum(one == other for one, other in zip(*passes, strict=True))
    print(f"{same} of {len(prompts)} replies are the same in both passes")


if __name__ == "__main__":
    main()
