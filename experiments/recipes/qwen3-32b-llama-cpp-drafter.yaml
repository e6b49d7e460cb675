# The --spec-* flags need a recent llama.cpp; build 9222 has them.
recipe_version: "2"
description: Qwen3-32B on llama.cpp, with Qwen3-0.6B as its drafter.
runtime: llama-cpp
model: Qwen/Qwen3-32B-GGUF:Q4_K_M
container: ghcr.io/ggml-org/llama.cpp:server-cuda13
max_nodes: 1

executor_config:
  entrypoint: ""

defaults:
  host: 127.0.0.1
  port: 8000
  ctx_size: 32768

command: |
  /app/llama-server \
    --host {host} --port {port} \
    --hf-repo {model} --n-gpu-layers all \
    --ctx-size {ctx_size} \
    --flash-attn on \
    --spec-type draft-simple \
    --hf-repo-draft Qwen/Qwen3-0.6B-GGUF:Q8_0 --n-gpu-layers-draft all \
    --spec-draft-n-max 16 \
    --spec-draft-p-min 0.75
