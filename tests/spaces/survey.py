"""Hold the default space of many recipes against real vLLM's parser, and against what its source says cannot boot.

    python -m tests.spaces.survey FOLDER...

No checkpoint is at hand, so each model is taken to be the kind with the widest space: a hybrid with one MTP layer.
Every drafter of the shipped table is taken to be on disk. Every settings is tried for one greedy stream, and a seeded
sample of the far larger space for four streams at temperature 1, with its further counts and batch sizes.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from autotune.engines import engine_for
from autotune.errors import InputError
from autotune.recipes import read_source, render
from autotune.records import ModelFacts
from autotune.spaces.apply import LaunchMaker
from autotune.spaces.fit import fit_space
from autotune.spaces.relatives import find_relatives
from autotune.spaces.widen import Prospects
from tests.support.vllm import vllm_prefix

SAMPLE = 60
# Runs in vLLM's own Python. It prints its help, then answers each command with its complaints and what it read.
PARSER = r"""
import contextlib, dataclasses, io, json, sys
out, sys.stdout = sys.stdout, sys.stderr
from pydantic import TypeAdapter
from vllm.config import SpeculativeConfig
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
    parser.parse_args(["--help=all"])
print(json.dumps(text.getvalue()), file=out, flush=True)

def error(message):
    raise ValueError(message)

parser.error = error
keys = {field.name: field.type for field in dataclasses.fields(SpeculativeConfig)}
simple = ("method", "num_speculative_tokens", "moe_backend", "draft_sample_method", "revision", "model")
adapters = {key: TypeAdapter(keys[key]) for key in simple}
for line in sys.stdin:
    complaints, read = [], {}
    try:
        read = vars(parser.parse_args(json.loads(line)))
        for key, value in (read["speculative_config"] or {}).items():
            keys[key]
            if key in adapters:
                adapters[key].validate_python(value)
    except (ValueError, KeyError) as refusal:
        complaints.append(str(refusal))
    print(json.dumps([complaints, read], default=str), file=out, flush=True)
"""


@contextmanager
def real_parser():
    """Yield vLLM's `--help=all`, and a function from a server's arguments to its complaints and what it read."""
    env = {**os.environ, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([vllm_prefix() / "bin/python", "-c", PARSER], env=env, **pipes) as vllm:

        def parse(words):
            print(json.dumps(words), file=vllm.stdin, flush=True)
            return json.loads(vllm.stdout.readline())

        yield json.loads(vllm.stdout.readline()), parse


def known_crashes(read):
    """The rules of vLLM 0.22 to 0.27 on a Spark, applied to what its parser read and not to our own edits."""
    draft = read["speculative_config"] or {}
    method, tokens = draft.get("method"), draft.get("num_speculative_tokens", 0)
    head_backend = draft.get("moe_backend") or read["moe_backend"]
    dtype = "bfloat16" if read["dtype"] == "auto" else read["dtype"]
    slots = (tokens - 1) * (read["max_num_seqs"] or 1024)
    rules = {
        "MTP head on a backend for quantised weights": method == "mtp"
        and head_backend not in ("auto", "triton", "flashinfer_trtllm", "flashinfer_cutlass", "aiter"),
        "ngram with asynchronous scheduling": method == "ngram" and read["async_scheduling"],
        "16-bit cache of another dtype": {dtype, read["kv_cache_dtype"]} == {"float16", "bfloat16"},
        "fp8 cache on FLASH_ATTN": "fp8" in read["kv_cache_dtype"]
        and "FLASH_ATTN" in str(read["attention_backend"]).upper(),
        "drafts fill the batch": method in ("dflash", "dspark") and slots >= (read["max_num_batched_tokens"] or 8192),
        "drafter in pipeline stages": method not in (None, "ngram") and read["pipeline_parallel_size"] > 1,
        "step larger than any CUDA graph": tokens + 1 > (read["max_cudagraph_capture_size"] or 512),
        "DSpark below its block": method == "dspark" and tokens < 5,
    }
    return {rule for rule, holds in rules.items() if holds}


def widest_facts(launch):
    config = {"dtype": "bfloat16", "mtp_num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    if "nvfp4" in str(launch.model).lower():
        config["quantization_config"] = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    return ModelFacts(config)


def default_commands(source, usage):
    launch = render(source)
    facts, usages = widest_facts(launch), {launch.image or "": usage}
    drafters = tuple(found for found in find_relatives(replace(source, folder=None), launch, facts, {}) if found.method)

    def space_for(**demand):
        prospects = Prospects(drafters=drafters, **demand)
        return fit_space(source, None, {}, facts, origin="", prospects=prospects, usages=usages).space

    wide = space_for(streams=4, samples=True)
    wide = replace(wide, knobs=tuple(replace(knob, values=knob.values + knob.beyond) for knob in wide.knobs))
    rng = random.Random(0)
    sample = filter(wide.allows, (wide.complete({}, rng) for _ in range(SAMPLE)))
    return map(LaunchMaker(source, facts, usages=usages).launch, (*space_for().all_settings(), *sample))


def stock_words(launch, foreign):
    """The server's arguments, less the recipe's own flags that only its patched image has."""
    arguments = engine_for("vllm").arguments(launch)
    arguments.remove(*foreign)
    return list(arguments.launch().argv[len(arguments.program) :])


def survey(source, help_text, parse, commands=default_commands):
    """Counts of settings: all, those that the parser refuses, and those that break a rule which the recipe keeps."""
    launch, counts = render(source), Counter()
    engine = engine_for("vllm")
    usage = engine.read_answer(help_text)
    foreign = [flag for flag, values in engine.arguments(launch).flags if _is_foreign(parse, flag, values)]
    complaints, own = parse(stock_words(launch, foreign))
    if complaints:
        return Counter({"recipes that vLLM itself refuses": 1})
    for edited in commands(source, usage):
        complaints, read = parse(stock_words(edited, foreign))
        crashes = set() if complaints else known_crashes(read) - known_crashes(own)
        counts.update({"settings": 1, "refused": bool(complaints), "known not to boot": bool(crashes)})
        counts.update([*complaints, *crashes])
    return counts


def _is_foreign(parse, flag, values):
    return bool(parse(["model", flag, *values])[0])


def main(folders, commands=default_commands):
    total = Counter()
    with real_parser() as (help_text, parse):
        for path in sorted(path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
            try:
                source = read_source(str(path))[0]
                if render(source).engine != "vllm":
                    continue
                counts = survey(source, help_text, parse, commands)
            except InputError as error:
                print(f"{path.name}: passed over: {str(error)[-70:]}")
                continue
            print(f"{path.name}: {dict(counts)}", flush=True)
            total.update({**counts, "recipes": 1})
    print(dict(total))


if __name__ == "__main__":
    main(sys.argv[1:])
