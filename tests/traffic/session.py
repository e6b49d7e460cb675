"""A short session of three clients, each through its own SDK and in its own protocol."""

import anthropic
import openai

from autotune.client import text
from autotune.speed import subjects
from tests.traffic.support import SCHEMA, TOOLS

KEY = "an-owners-own-key-0123456789"


class Session:
    """Each method holds one conversation. `counts` gathers each turn's prompt, cached and reply tokens."""

    def __init__(self, url, *, system, turns, reply_tokens):
        self._openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self._anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        self._system, self._turns, self._reply_tokens = system, turns, reply_tokens
        self.counts = []

    @property
    def hit_rate(self):
        return sum(cached for _, cached, _ in self.counts) / sum(prompt for prompt, _, _ in self.counts)

    def chat(self, number):
        def ask(history, _):
            chunks = list(
                self._openai.chat.completions.create(
                    model="smol",
                    messages=[{"role": "system", "content": self._system}, *history],
                    tools=TOOLS,
                    temperature=0.7,
                    max_tokens=self._reply_tokens,
                    stream=True,
                    stream_options={"include_usage": True},
                )
            )
            usage = chunks[-1].usage
            words = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
            return words, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens

        self._converse(number, ask)

    def responses(self, number):
        def ask(history, streamed):
            items = [{"type": "message", **message} for message in history]
            for item in items:
                kind = "input_text" if item["role"] == "user" else "output_text"
                item["content"] = [{"type": kind, "text": item["content"]}]
            answer = self._openai.responses.create(
                model="smol",
                instructions=self._system,
                input=items,
                tools=[{"type": "function", **TOOLS[0]["function"]}],
                temperature=0.7,
                max_output_tokens=self._reply_tokens,
                stream=streamed,
            )
            response = list(answer)[-1].response if streamed else answer
            usage = response.usage
            cached = usage.input_tokens_details.cached_tokens
            return response.output_text, usage.input_tokens, cached, usage.output_tokens

        self._converse(number, ask)

    def messages(self, number):
        def ask(history, streamed):
            request = {
                "model": "smol",
                "system": self._system,
                "messages": history,
                "tools": [{"name": "read", "input_schema": SCHEMA}],
                "max_tokens": self._reply_tokens,
                "extra_body": {"temperature": 0.7},
            }
            if streamed:
                with self._anthropic.messages.stream(**request) as stream:
                    message = stream.get_final_message()
            else:
                message = self._anthropic.messages.create(**request)
            words, cached = "".join(block.text for block in message.content), message.usage.cache_read_input_tokens
            return words, message.usage.input_tokens + cached, cached, message.usage.output_tokens

        self._converse(number, ask)

    def _converse(self, number, ask):
        history = []
        for turn in range(self._turns):
            question = f"{text.prose(f'{number}.{turn}', 100)} {subjects.question(number * self._turns + turn)}"
            history = [*history, {"role": "user", "content": question}]
            words, *counts = ask(history, turn != 1)
            self.counts.append(tuple(counts))
            history = [*history, {"role": "assistant", "content": words or "Yes."}]
