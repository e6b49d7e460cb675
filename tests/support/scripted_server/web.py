"""The HTTP surface, and the state that requests share: the prefix cache and the counters."""

import contextlib
import itertools
import json
import os
import sys
import threading
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import model
from .generation import Generation

VERSION = "0.23.0"


class Server(ThreadingHTTPServer):
    """`requests` holds each generation request; `peak_streams` is the most that ran at once."""

    request_queue_size = 128

    def __init__(self, address, flags, behaviour, exits=False):
        super().__init__(address, Handler)
        self.flags, self.knobs, self.behaviour, self.exits = flags, flags.knobs, behaviour, exits
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.api_key = flags.get("--api-key") or (os.environ.get("VLLM_API_KEY") if exits else None)
        self.requests, self.counts, self.streams, self.peak_streams = [], Counter(), 0, 0
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.overlaps = itertools.count(1)
        self._blocks, self._last_block, self._out_of_memory = set(), None, False

    def is_out_of_memory(self):
        limit = self.behaviour.out_of_memory_at_streams
        if limit and self.streams >= limit and not self._out_of_memory:
            self._out_of_memory = True
            print("RuntimeError: Decode out of memory. Try to lower your batch size.", file=sys.stderr, flush=True)
        return self._out_of_memory

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()

    def die(self):
        if not self.exits:
            self.stop()
        elif not self.behaviour.dying_s:
            self._exit()
        elif not self.stopped.is_set():
            dying = threading.Timer(self.behaviour.dying_s, self._exit)
            dying.daemon = False  # it keeps the process alive once nothing is served
            dying.start()
            self.stop()

    def _exit(self):
        print(self.behaviour.death_log, file=sys.stderr, flush=True)
        os._exit(self.behaviour.exit_code)

    def look_up(self, tokens, salt):
        """Cached tokens of a prompt, and whether another prefix was served since it was cached."""
        if not self.knobs["prefix_caching"]:
            return 0, False
        size, key, keys = self.behaviour.block_tokens, salt if self.behaviour.cache_salt else None, []
        for start in range(0, len(tokens) - size, size):
            key = hash((key, *tokens[start : start + size]))
            keys.append(key)
        with self.lock:
            hits = 0 if self.behaviour.cache_never_hits else sum(key in self._blocks for key in keys)
            self._blocks.update(keys)
            returned, self._last_block = keys[2:3] != self._last_block, keys[2:3]
            self.counts.update(queries=len(tokens), hits=hits * size)
        return hits * size, hits >= 3 and returned

    def count_step(self, drafted, accepted):
        with self.lock:
            self.counts.update(generated=1 + accepted, drafts=1, drafted=drafted, accepted=accepted)
            self.counts.update(range(accepted))

    def count_drafts(self, tokens, rates):
        drafts = tokens / (1 + sum(rates))
        with self.lock:
            self.counts.update(generated=tokens, drafts=drafts, drafted=drafts * len(rates))
            self.counts.update({"accepted": drafts * sum(rates), **{i: drafts * r for i, r in enumerate(rates)}})

    def metrics(self):
        counts, knobs, k = self.counts, self.knobs, self.knobs["num_speculative_tokens"]
        if self.flags.engine == "sglang":
            return self._sglang_metrics()
        config = (
            f',block_size="{self.behaviour.block_tokens}",cache_dtype="{knobs["kv_cache_dtype"]}"'
            f',enable_prefix_caching="{knobs["prefix_caching"]}"'
        )
        rows = [("cache_config_info", config, 1), ("num_requests_running", "", self.streams)]
        rows += [(f"prefix_cache_{name}_total", "", counts[name]) for name in ("queries", "hits")]
        rows += [("generation_tokens_total", "", counts["generated"])]
        every = self.behaviour.preempts_every
        rows += [("num_preemptions_total", "", len(self.requests) // every if every else 0)]
        if k:
            names = {"drafts": "drafts", "draft_tokens": "drafted", "accepted_tokens": "accepted"}
            rows += [(f"spec_decode_num_{name}_total", "", counts[key]) for name, key in names.items()]
            rows += [("spec_decode_num_accepted_tokens_per_pos_total", f',position="{i}"', counts[i]) for i in range(k)]
        return "".join(f'vllm:{name}{{engine="0",model_name="m"{more}}} {round(n)}.0\n' for name, more, n in rows)

    def _sglang_metrics(self):
        counts = self.counts
        has_reported = counts["drafted"] and counts["drafts"] >= 40  # it sets these gauges every 40 steps
        gauges = {
            "max_total_num_tokens": self.behaviour.kv_tokens,
            "num_running_reqs": self.streams,
            "spec_accept_length": 1 + counts["accepted"] / counts["drafts"] if has_reported else 0,
            "spec_accept_rate": counts["accepted"] / counts["drafted"] if has_reported else 0,
        }
        totals = {
            "prompt_tokens": counts["prompted"],
            "cached_tokens": counts["hits"],
            "generation_tokens": counts["written"],
            "num_requests": counts["ended"],
            "spec_verify_calls": counts["verified"],
        }
        series = gauges | {f"{name}_total": count for name, count in totals.items() if count}  # none is listed at 0
        return "".join(f'sglang:{name}{{model_name="m"}} {float(value)}\n' for name, value in series.items())

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def refuse(self, status, message):
        error = {"message": message, "type": "Error", "param": None, "code": status}
        self.send(status, {"object": "error", **error} if self.server.flags.engine == "sglang" else {"error": error})

    def _admitted(self):
        key = self.server.api_key
        if self.path in self.server.behaviour.missing:
            self.refuse(404, "Not Found")
        elif key and self.path.startswith("/v1") and self.headers.get("Authorization") != f"Bearer {key}":
            self.refuse(401, "Unauthorized")
        else:
            return True
        return False

    def do_GET(self):
        server, behaviour = self.server, self.server.behaviour
        if not self._admitted():
            return
        context = {"max_model_len": behaviour.context_tokens} if behaviour.lists_context else {}
        card = {"object": "model", "owned_by": server.flags.engine, **context}
        models = [{"id": name, **card} for name in (server.flags.model, *behaviour.models)]
        pages = {"/health": "", "/v1/models": {"object": "list", "data": models}, "/metrics": server.metrics()}
        if server.flags.engine == "sglang":
            found = {"version": "1.0.1", "max_total_num_tokens": behaviour.kv_tokens}
            pages["/server_info"] = server.flags.server_args | found
            if not server.flags.get("--enable-metrics"):
                del pages["/metrics"]
        else:
            pages["/version"] = {"version": VERSION}
        if self.path in pages:
            self.send(200, pages[self.path])
        else:
            self.refuse(404, "Not Found")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admitted():
            return
        if self.path == "/tokenize":
            ids = [zlib.crc32(token.encode()) % 50_000 for token in model.tokenize(model.render(request))]
            self.send(200, {"count": len(ids), "tokens": ids, "max_model_len": self.server.behaviour.context_tokens})
        elif self.path in ("/v1/chat/completions", "/v1/completions") or (
            self.path == "/generate" and self.server.flags.engine == "sglang"
        ):
            with self._running(request):
                Generation(self, request).run()
        else:
            self.refuse(404, "Not Found")

    @contextlib.contextmanager
    def _running(self, request):
        server = self.server
        with server.lock:
            server.requests.append(request)
            self.number = len(server.requests)
            server.streams += 1
            server.peak_streams = max(server.peak_streams, server.streams)
        try:
            yield
        finally:
            with server.lock:
                server.streams -= 1
