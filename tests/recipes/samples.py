"""Recipes of each shape, and short ways to read and export them."""

from dataclasses import replace

from autotune.recipes import render, write_back
from autotune.recipes.read.kinds import kind_of
from autotune.recipes.read.tidy import tidy
from autotune.records import Source

EUGR = """\
# Tested on one Spark \u2014 the \u201cfast\u201d set-up
recipe_version: "1"
name: Heron
model: acme/heron-30b
container: vllm-node   # built locally

mods:
  - mods/fix-template

defaults:
  port: 8000
  tensor_parallel: 2   # both Sparks
  max_num_seqs: 4
  depth: 5

env:
  ATOMIC_ADD: 1

our_notes: {owner: lab, tags: [a, b]}

command: |
  vllm serve acme/heron-30b \\
    --port {port} \\
    --max-num-seqs {max_num_seqs} \\
    --enable-prefix-caching \\
    --speculative-config '{{"method":"mtp","num_speculative_tokens":{depth}}}' \\
    -tp {tensor_parallel} \\
    --distributed-executor-backend ray
"""
SPARKRUN = """\
model: acme/heron-30b
runtime: vllm
container: registry.example/vllm:1
executor_config:
  entrypoint: ""
  cap_add: [IPC_LOCK]
  volumes: [/data]
defaults: {port: 8000, kv: fp8, speculative_config: '{"method":"dflash","model":"acme/draft"}'}
pre_exec:
  - echo {model}
command: >-
  vllm serve {model} --port {port}
  --kv-cache-dtype={kv} --limits '{"image":{"count":2}}'
  --speculative-config '{speculative_config}'
"""
SCRIPTED = """\
model: acme/heron-30b
container: vllm-node
env:
defaults: &shared
  port: 8000
benchmark: *shared
command: |
  # it's warmed up first
  export CACHE=/tmp/c LEVEL=2;
  cat <<END > /tmp/note
  don't
  END
  MODE=fast exec /usr/local/bin/vllm serve {model} --port {port} --template "$HOME/t.jinja" 2>&1 | tee /tmp/log"""
COMMANDLESS = """\
model: acme/heron-30b
runtime: vllm
container: registry.example/vllm:1
defaults:
  port: 8001
  enable_prefix_caching: false
  trust_remote_code: true
  colour: blue
  speculative_config:
    method: mtp
    num_speculative_tokens: 2
"""
WRAPPED = """\
model: acme/heron-30b
container: vllm-node
command: bash -c "pip list && vllm serve {model} --port 8000"
"""
SNIPPET = """\
#!/bin/bash
# Heron, don't change the port
MODEL=acme/heron-30b
docker rm -f heron
sudo docker run -dit --name heron --gpus=all -p 127.0.0.1:8000:8000 \\
  -v ~/.cache/huggingface:/root/.cache/huggingface -e LEVEL=2 -e HF_TOKEN \\
  vllm/vllm-openai:v1 \\
  --model "$MODEL" --port ${PORT:-8000} \\
  --limits '{"image":2}'
curl localhost:8000/health
"""
SNIPPET_WITH_SCRIPT = """\
docker run --rm --entrypoint bash vllm-node -c "pip list && export LEVEL=2 && \\
  vllm serve acme/heron-30b --limits '{\\"image\\":2}' \\
  --port 8000"
"""
SNIPPET_IN_SINGLE_QUOTES = "docker create vllm-node bash -lc 'LEVEL=2 vllm serve acme/heron-30b --port 8000'\n"
ALL = (EUGR, SPARKRUN, SCRIPTED, COMMANDLESS, WRAPPED, SNIPPET, SNIPPET_WITH_SCRIPT, SNIPPET_IN_SINGLE_QUOTES)


def source_of(text, **fields):
    return Source("r.yaml", text, form=kind_of(tidy(text)), **fields)


def rendered(text, **values):
    return render(source_of(text), values)


def with_command(command, defaults="{k: 3}"):
    return f"model: a/b\ncontainer: c\ndefaults: {defaults}\ncommand: |\n  {command}\n"


def exported(text, *, words=None, format=None, comment="", **changes):
    """The export of `text` with each of `words` replaced, and with other fields of its launch changed."""
    launch = rendered(text)
    argv = tuple(new for word in launch.argv for new in (words or {}).get(word, [word]))
    return write_back(source_of(text), replace(launch, argv=argv, **changes), format=format, comment=comment)
