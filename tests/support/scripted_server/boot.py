"""The server as a process: its boot log, and the ways in which a boot fails."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from . import nodes
from .script import Flags, behaviour_for, load_script
from .web import VERSION, Server


def main(argv):
    engine, *words = argv
    flags = Flags(engine, words[1:] if words[:1] == ["serve"] else words)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        behaviour = behaviour_for(load_script(), flags)
        knobs = flags.knobs
    except json.JSONDecodeError as error:
        print(f"vllm serve: error: argument --speculative-config/-sc: Value {error.doc} cannot be converted to dict")
        sys.exit(2)
    if any(word.startswith("--help") for word in words):
        print(behaviour.help or f"usage: {engine} serve [model_tag] [options]")
        return
    if behaviour.record:
        with Path(behaviour.record).open("a") as record:
            record.write(json.dumps({"argv": argv, "env": dict(os.environ), "pid": os.getpid()}) + "\n")
    lines = (_sglang_log if engine == "sglang" else _vllm_log)(flags, knobs, behaviour)
    for number, line in enumerate(lines):
        _log(engine, line)
        time.sleep(behaviour.boot_s / len(lines))
        if number == 1:
            _misbehave(behaviour)
            peers = nodes.meet(flags)
    nodes.depend_on(peers, is_headless=flags.get("--headless"))
    address = (flags.get("--host", "127.0.0.1"), int(flags.get("--port", 30000 if engine == "sglang" else 8000)))
    server = Server(address, flags, behaviour, exits=True)
    _log(engine, "The server is fired up and ready to roll!" if engine == "sglang" else "Application startup complete.")
    server.serve_forever()


def _misbehave(behaviour):
    if behaviour.boot_log:
        print(behaviour.boot_log, flush=True)
    if behaviour.crash is not None:
        print(behaviour.crash, file=sys.stderr, flush=True)
        sys.exit(behaviour.exit_code)
    while behaviour.hang_at_boot:
        time.sleep(1)


def _log(engine, line):
    stamp = time.strftime("%m-%d %H:%M:%S")
    if engine == "sglang":
        prefix = f"[{time.strftime('%Y')}-{stamp} PID{os.getpid()}]"
    elif line.startswith("Application"):  # uvicorn's own line
        prefix = f"(APIServer pid={os.getpid()}) INFO:    "
    else:
        process = "APIServer" if line.startswith("non-default") else "EngineCore"
        prefix = f"({process} pid={os.getpid()}) INFO {stamp} [core.py:1]"
    print(prefix, line, flush=True)


def _vllm_log(flags, knobs, behaviour):
    given = {name.lstrip("-").replace("-", "_"): value for name, value in flags.values.items()}
    dtype = "bfloat16" if knobs["dtype"] == "auto" else knobs["dtype"]
    method, tokens = knobs["speculative_method"], knobs["num_speculative_tokens"]
    speculation = f"SpeculativeConfig(method='{method}', model=None, num_spec_tokens={tokens})" if tokens else None
    context = behaviour.context_tokens
    return [
        f"non-default args: {given}",
        f"Initializing a V1 LLM engine (v{VERSION}) with config: model='{flags.get('--model')}', "
        f"speculative_config={speculation}, dtype=torch.{dtype}, max_seq_len={context}, "
        f"kv_cache_dtype={knobs['kv_cache_dtype']}, enable_prefix_caching={knobs['prefix_caching']}",
        _attention_line(flags, knobs),
        "Loading weights took 0.12 seconds",
        "Model loading took 1.20 GiB memory and 0.150000 seconds",
        "torch.compile took 0.05 s in total",
        "Initial profiling/warmup run took 0.01 s",
        "Available KV cache memory: 40.00 GiB",
        f"GPU KV cache size: {behaviour.kv_tokens:,} tokens",
        f"Maximum concurrency for {context:,} tokens per request: {behaviour.kv_tokens / context:.2f}x",
        "Graph capturing finished in 1 secs, took 0.10 GiB",
        "init engine (profile, create kv cache, warmup model) took 0.30 s (compilation: 0.05 s)",
    ]


def _attention_line(flags, knobs):
    if pinned := flags.get("--attention-backend"):
        return f"Using AttentionBackendEnum.{pinned.upper()} backend."
    fitting = ["FLASHINFER", "TRITON_ATTN"] if "fp8" in knobs["kv_cache_dtype"] else ["FLASH_ATTN", "TRITON_ATTN"]
    return f"Using {fitting[0]} attention backend out of potential backends: {fitting}."


def _sglang_log(flags, knobs, behaviour):
    return [
        f"server_args={flags.server_args}",
        "Load weight begin. avail mem=110.00 GB",
        "Load weight end. elapsed=0.12 s, type=FakeForCausalLM, avail mem=108.80 GB, mem usage=1.20 GB.",
        f"KV Cache is allocated. dtype: torch.bfloat16, #tokens: {behaviour.kv_tokens}, K size: 20.00 GB",
        "Capture target decode CUDA graph end. bs=[1, 2, 4], elapsed=0.10 s, mem usage=0.10 GB, avail mem=68.70 GB.",
        f"max_total_num_tokens={behaviour.kv_tokens}, chunked_prefill_size=4096, max_prefill_tokens=16384, "
        f"max_running_requests={flags.get('--max-running-requests', 48)}, context_len={behaviour.context_tokens}",
    ]
