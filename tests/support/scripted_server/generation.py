"""One reply, paced and spoilt as the script says."""

import itertools
import json
import math
import random
import time
from dataclasses import replace

from . import model


class Generation:
    """Serves one request."""

    def __init__(self, handler, request):
        self.handler, self.request = handler, request
        self.server, self.behaviour = handler.server, handler.server.behaviour
        self.due = time.monotonic()  # when the next token is ready; absolute, so lateness does not add up
        self.is_chat = "messages" in request
        self.prompt = model.render(request)
        self.prompt_tokens = model.tokenize(self.prompt)
        self.limit = request.get("max_tokens") or request.get("max_completion_tokens")
        switched_off = request.get("chat_template_kwargs", {}).get("enable_thinking") is False
        self.thinks = self.is_chat and not (switched_off and self.behaviour.thinking_switch)
        if self.behaviour.sampled_acceptance is not None and request.get("temperature") != 0:
            self.behaviour = replace(self.behaviour, acceptance=self.behaviour.sampled_acceptance)
        for traits, keys in self.behaviour.on.items():
            if all(map(self._has, str(traits).split("+"))):
                self.behaviour = replace(self.behaviour, **keys)
        self.acceptance = [*self.behaviour.acceptance, *[0] * 64][: self.server.knobs["num_speculative_tokens"]]
        self.fault = self.behaviour.fault if handler.number % self.behaviour.fault_every == 0 else None
        self.cached = self.sent = 0
        self.is_sglang = self.server.flags.engine == "sglang"
        self.verified = []  # the drafts that each step accepted
        self.spoilt = None  # decided when another request first runs beside this one

    def _has(self, trait):
        if trait.isdigit():
            return len(self.prompt_tokens) > int(trait)
        if trait.startswith("~"):
            return trait[1:] in self.prompt
        fields = {"schema": self.request.get("response_format"), "tools": self.request.get("tools")}
        return {"image": model.images(self.request), "thinking": self.thinks, **fields}[trait]

    def run(self):
        behaviour, server = self.behaviour, self.server
        if refusal := self._refusal():
            self.handler.refuse(*refusal)
            return
        if _reached(self.handler.number - 1, behaviour.die_after_requests) or _reached(
            server.streams, behaviour.die_at_streams
        ):
            server.die()
            return
        if server.is_out_of_memory():
            self.handler.refuse(500, "Internal Server Error")
            return
        behaviour.loops |= _reached(server.streams, behaviour.loops_after_streams)
        self.cached, returned = server.look_up(self.prompt_tokens, self.request.get("cache_salt"))
        self.answer = model.answer(self.request, behaviour, stale_cache=returned and behaviour.cache_damage)
        self.due += (len(self.prompt_tokens) - self.cached) / behaviour.prefill_tps
        if self.request.get("stream"):
            self._stream()
        elif not self._stalls(lambda: None):
            self._whole()

    def _refusal(self):
        context, needed = self.behaviour.context_tokens, len(self.prompt_tokens) + (self.limit or 1)
        if unknown := [name for name in self.behaviour.rejects if name in self.request]:
            return 400, f"Unrecognized request argument supplied: {unknown[0]}"
        if self.is_sglang and self.request.get("return_token_ids") and self.request.get("stream"):
            return 400, "return_token_ids is not supported with streaming on /v1/chat/completions."
        if self.request.get("model", self.server.flags.model) not in (self.server.flags.model, *self.behaviour.models):
            return 404, f"The model `{self.request['model']}` does not exist."
        if needed > context:
            return 400, f"This model's maximum context length is {context} tokens. However, you requested {needed}."
        if self.fault == "http_400" or (model.images(self.request) and not self.behaviour.vision):
            return 400, "The request is not supported."
        if self.behaviour.shared_context and self.server.streams > 1:
            return 500, "Context size has been exceeded."
        return (500, "Internal Server Error") if self.fault == "http_500" else None

    def _stalls(self, tick):
        behaviour = self.behaviour
        cued = behaviour.stall_on is not None and behaviour.stall_on in self.prompt
        if not (cued or _reached(self.handler.number - 1, behaviour.stall_after_requests)):
            return False
        self.server.counts.update(stalls=1)
        while not self.server.stopped.wait(0.05):
            tick()
        return True

    def _pieces(self):
        """(field, token) pairs, and the reason for ending."""
        behaviour, answer = self.behaviour, self.answer
        thought = model.prose("thought" + self.prompt[-200:], behaviour.thinking_tokens if self.thinks else 0)
        where = behaviour.thinking_field or {"vllm": "reasoning"}.get(self.server.flags.engine, "reasoning_content")
        thought = ["<think>", *thought, "</think>"] if thought and where == "content" else thought
        pieces = [(where, token) for token in thought]
        if self.fault == "no_answer" and thought and len(thought) < (self.limit or math.inf):
            return pieces, "stop"
        pieces += [("arguments" if answer.tool else "content", token) for token in answer.tokens]
        if self.fault == "runaway":
            return itertools.cycle([("content", token) for token in model.prose("on", 997)]), "length"
        if self.fault == "empty":
            return [], "stop"
        if self.limit and len(pieces) >= self.limit:
            return pieces[: self.limit], "length"
        return pieces, "tool_calls" if answer.tool else "stop"

    def _paced(self, pieces):
        behaviour, pieces = self.behaviour, iter(pieces)
        if self.is_sglang and self.acceptance and not behaviour.step_ms:  # it tells of its steps, so they must be real
            behaviour = self.behaviour = replace(behaviour, step_ms=1000 / behaviour.decode_tps)
        for size, token_s, step_s in self._steps() if behaviour.step_ms else self._chunks():
            chunk = list(itertools.islice(pieces, size))
            if not chunk:
                break
            crowding = 1 + behaviour.slowdown_per_stream * (self.server.streams - 1)
            self.due += (step_s + len(chunk) * token_s) * crowding
            if self.sent:
                self.due, behaviour.compiles_s = self.due + behaviour.compiles_s, 0.0
            time.sleep(max(0.0, self.due - time.monotonic()))
            if self.server.stopped.is_set():
                raise ConnectionAbortedError
            if behaviour.step_ms and self.sent:
                self.server.count_step(len(self.acceptance), accepted=len(chunk) - 1)
            is_first = not self.sent
            if self.server.knobs["num_speculative_tokens"] and not is_first:
                self.verified.append(len(chunk) - 1)
            self.sent += len(chunk)
            yield self._spoilt_by_overlap(chunk)
            if is_first:  # a late start is not made up for, or a busy machine would send the whole reply at once
                self.due = max(self.due, time.monotonic())
        if not behaviour.step_ms:
            self.server.count_drafts(self.sent, self.acceptance)
        with self.server.lock:
            self.server.counts.update(
                ended=1, prompted=len(self.prompt_tokens), written=self.sent, verified=len(self.verified)
            )

    def _chunks(self):
        """The tokens of each chunk, the seconds of a token, and the seconds of the chunk on top."""
        behaviour = self.behaviour
        token_s = 1 / (behaviour.decode_tps * behaviour.tps_by_kind.get(self.answer.kind, 1))
        yield behaviour.first_chunk_tokens or behaviour.chunk_tokens, token_s, 0
        yield from itertools.repeat((behaviour.chunk_tokens, token_s, 0))

    def _steps(self):
        """Likewise. The same text under the same numerics has the same luck on every boot."""
        behaviour, rates = self.behaviour, self.acceptance
        chance = random.Random(f"{self.prompt[-400:]}{behaviour.logprob_shift}")
        luck = behaviour.acceptance_by_kind.get(self.answer.kind, 1) * math.exp(chance.gauss(0, behaviour.text_luck))
        rates = [luck * rate / (luck * rate + 1 - rate) for rate in rates]
        step_s = behaviour.step_ms / 1000 * (1 + behaviour.draft_cost * len(rates))
        yield 1, 0, step_s
        while True:
            draw = chance.random()
            yield 1 + sum(draw < rate for rate in rates), 0, step_s

    def _spoilt_by_overlap(self, chunk):
        behaviour, server = self.behaviour, self.server
        exposed = behaviour.overlap_damage and len(self.prompt_tokens) >= behaviour.overlap_damage_from_tokens
        if self.spoilt is None and exposed and server.streams > 1:
            self.spoilt = next(server.overlaps) % behaviour.overlap_damage_every == 0
        if not self.spoilt:
            return chunk
        junk = model.JUNK[behaviour.overlap_damage]
        return [(field, junk[at % len(junk)]) for at, (field, _) in enumerate(chunk, self.sent)]

    def _prompt_logprobs(self, count):
        behaviour = self.behaviour
        if not count or not behaviour.prompt_logprobs or behaviour.logprobs != "real":
            return None
        every = behaviour.spoils_prompt_logprobs_every
        tokens = self.prompt_tokens[::-1] if every and self.handler.number % every == 0 else self.prompt_tokens
        return model.prompt_logprobs(tokens, count, behaviour.logprob_shift)

    def _sglang_page(self):
        rows = self._prompt_logprobs(self.request.get("top_logprobs_num"))
        listed = rows and [row and [[value, token, None] for token, value in row.items()] for row in rows]
        return {"text": " the", "meta_info": {"prompt_tokens": len(self.prompt_tokens), "input_top_logprobs": listed}}

    def _choice(self, chunk, key):
        fields = {}
        for name, token in chunk:
            fields[name] = fields.get(name, "") + token
        if not self.is_chat:
            return {"index": 0, "text": fields.get("content", ""), "logprobs": self._logprobs(chunk)}
        if "arguments" in fields:
            call = {"index": 0, "function": {"arguments": fields.pop("arguments")}}
            if self.answer.tool:
                call.update(id=f"call_{self.handler.number}", type="function")
                call["function"]["name"], self.answer.tool = self.answer.tool, None
            fields["tool_calls"] = [call]
        role = {"role": "assistant", "content": None} if key == "message" else {}
        return {"index": 0, key: {**role, **fields}, "logprobs": self._logprobs(chunk)}

    def _logprobs(self, chunk):
        if not self.request.get("logprobs") or self.behaviour.logprobs == "none":
            return None
        count = self.request.get("top_logprobs", 0) if self.is_chat else self.request["logprobs"]
        rows = []
        for position, (_, token) in enumerate(chunk, self.sent - len(chunk)):
            top = model.top_logprobs(f"{self.prompt}{position}", count, self.behaviour.logprob_shift)
            top = {} if self.behaviour.logprobs == "fake" else top
            rows.append((token, max(top.values(), default=0.0), top))
        if not self.is_chat:
            return dict(zip(("tokens", "token_logprobs", "top_logprobs"), zip(*rows, strict=True), strict=False))
        return {
            "content": [
                {"token": token, "logprob": best, "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}
                for token, best, top in rows
            ]
        }

    def _usage(self):
        if self.behaviour.usage == "none":
            return {}
        prompt, flags = len(self.prompt_tokens), self.server.flags
        usage = {"prompt_tokens": prompt, "completion_tokens": self.sent, "total_tokens": prompt + self.sent}
        if (self.cached and flags.get("--enable-prompt-tokens-details")) or flags.get("--enable-cache-report"):
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached}
        return {"usage": usage}

    def _whole(self):
        if self.fault in ("error", "cut"):
            self.handler.refuse(500, "EngineCore encountered an issue.")
            return
        if "text" in self.request:
            self.handler.send(200, self._sglang_page())
            return
        pieces, finish = self._pieces()
        everything = [piece for chunk in self._paced(pieces) for piece in chunk]
        choice = {**self._choice(everything, "message"), "finish_reason": finish}
        if self.server.flags.engine == "vllm" and (rows := self._prompt_logprobs(self.request.get("prompt_logprobs"))):
            choice["prompt_logprobs"] = [row and {token: {"logprob": p} for token, p in row.items()} for row in rows]
        self.handler.send(200, {"id": "cmpl", "model": self.server.flags.model, "choices": [choice], **self._usage()})

    def _stream(self):
        handler, options = self.handler, self.request.get("stream_options") or {}
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        self._event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
        if self._stalls(self._keep_alive):
            return
        while self.fault == "flood":
            handler.wfile.write(b"x" * 65536)
        continuous = options.get("continuous_usage_stats") and self.behaviour.usage == "continuous"
        pieces, finish = self._pieces()
        for number, chunk in enumerate(self._paced(pieces)):
            self._event({"choices": [self._choice(chunk, "delta")], **(self._usage() if continuous else {})})
            if number == 1 and self.fault in ("error", "cut"):
                break
        if self.fault == "cut":
            return
        if self.fault == "error":
            self._event({"error": {"message": "EngineCore encountered an issue.", "type": "Error", "code": 500}})
        else:
            self._event({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        if self.is_sglang and self.verified and self.request.get("return_spec_tokens_details"):
            self._event({"choices": [], "usage": None, "sglext": {"spec_tokens_details": self._sglang_drafts()}})
        if options.get("include_usage") and self._usage():
            self._event({"choices": [], **self._usage()})
        handler.wfile.write(b"data: [DONE]\n\n")

    def _sglang_drafts(self):
        return {
            "spec_verify_ct": len(self.verified),
            "spec_num_proposed_drafts": len(self.verified) * len(self.acceptance),
            "spec_correct_drafts_histogram": [self.verified.count(n) for n in range(max(self.verified) + 1)],
        }

    def _keep_alive(self):
        if self.behaviour.keepalive:
            self.handler.wfile.write(b": ping\n\n")
            self._event({"choices": [{"index": 0, "delta": {"content": ""}}]})

    def _event(self, body):
        self.handler.wfile.write(f"data: {json.dumps(body)}\n\n".encode())


def _reached(count, limit):
    return limit is not None and count >= limit
