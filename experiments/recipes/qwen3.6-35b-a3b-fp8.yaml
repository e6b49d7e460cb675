# The baseline has 16-bit KV, no prefix cache and no speculation, so every shortcut is judged against plain settings.
recipe_version: "2"
description: Qwen3.6-35B-A3B in FP8 on one Spark, serving tool calls.
runtime: vllm
model: Qwen/Qwen3.6-35B-A3B-FP8
container: vllm-node
max_nodes: 1

defaults:
  host: 127.0.0.1
  port: 8000
  max_model_len: 65536
  gpu_memory_utilization: 0.7

# FlashInfer is pinned because it takes both KV types. Unpinned, fp8 KV would change the backend as well.
command: |
  vllm serve {model} \
    --host {host} --port {port} \
    --max-model-len {max_model_len} \
    --gpu-memory-utilization {gpu_memory_utilization} \
    --max-num-seqs 8 --max-num-batched-tokens 16384 \
    --attention-backend flashinfer \
    --no-enable-prefix-caching \
    --reasoning-parser qwen3 \
    --enable-auto-tool-choice --tool-call-parser qwen3_xml
