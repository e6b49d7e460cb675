"""Launches and recipes from one line of shell, and the facts of a few invented models."""

import shlex
import textwrap

from autotune.engines import engine_for
from autotune.launch import Launch
from autotune.records import ModelFacts, Source

UNKNOWN = ModelFacts()
DENSE = ModelFacts({"model_type": "llama", "torch_dtype": "bfloat16"})
HYBRID = ModelFacts(
    {"text_config": {"dtype": "bfloat16", "mtp_num_hidden_layers": 1, "layer_types": ["linear_attention"]}}
)
GGUFS = ModelFacts(
    files=("tiny-F16.gguf", "tiny-Q8_0.gguf", "tiny-Q4_0.gguf", "other-Q6_K.gguf", "mmproj-tiny-F32.gguf")
)

VLLM = "vllm serve acme/tiny"
SGLANG = "python3 -m sglang.launch_server --model-path acme/tiny"
LLAMA = "llama-server -m /models/tiny-F16.gguf"


def launch(command, *, image="acme/server:latest", env=None, model=None):
    engine = next((name for name in ("vllm", "sglang") if name in command), None)
    engine = engine or ("llama_cpp" if "llama-server" in command else "other")
    return Launch(engine, "sparkrun", image, tuple(shlex.split(command)), env or {}, model)


def applied(command, settings, facts=UNKNOWN, **fields):
    before = launch(command, **fields)
    return engine_for(before.engine).apply(before, settings, facts)


def edited(command, settings, facts=UNKNOWN, **fields):
    return shlex.join(applied(command, settings, facts, **fields).argv)


def read(command, knob, facts=UNKNOWN, **fields):
    found = launch(command, **fields)
    return engine_for(found.engine).value_of(found, knob, facts)


def recipe(command, more=""):
    runtime = {"llama_cpp": "llama-cpp"}.get(launch(command).engine, launch(command).engine)
    head = f"model: acme/tiny\nruntime: {runtime}\ncontainer: acme/server:latest\n"
    return Source("/recipes/tiny.yaml", f"{head}{textwrap.dedent(more)}\ncommand: |\n  {command}\n")
