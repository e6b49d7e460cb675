# If your image needs mods to load AutoRound checkpoints, list them under `mods`.
recipe_version: "2"
description: Qwen3.6-35B-A3B in AutoRound INT4 on one Spark, with a DFlash drafter.
runtime: vllm
model: Intel/Qwen3.6-35B-A3B-int4-AutoRound
container: vllm-node
max_nodes: 1

defaults:
  host: 127.0.0.1
  port: 8000
  max_model_len: 131072
  gpu_memory_utilization: 0.7
  speculative_config: '{"method": "dflash", "model": "z-lab/Qwen3.6-35B-A3B-DFlash", "num_speculative_tokens": 8}'

env:
  VLLM_MARLIN_USE_ATOMIC_ADD: "1"

# DFlash needs a backend with non-causal attention.
command: |
  vllm serve {model} \
    --host {host} --port {port} \
    --max-model-len {max_model_len} \
    --gpu-memory-utilization {gpu_memory_utilization} \
    --max-num-seqs 16 --max-num-batched-tokens 32768 \
    --attention-backend flash_attn \
    --speculative-config '{speculative_config}' \
    --enable-prefix-caching \
    --reasoning-parser qwen3 \
    --enable-auto-tool-choice --tool-call-parser qwen3_coder
