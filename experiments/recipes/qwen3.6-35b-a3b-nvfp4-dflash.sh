# Qwen3.6-35B-A3B in NVFP4 with a DFlash drafter, on a community build of vLLM. Both models come from the
# Hugging Face cache, which is mounted read-only. The 16-bit KV cache is named because flash_attn has no fp8 KV on GB10.
docker run --rm --gpus all --shm-size 16g \
  -p 127.0.0.1:8000:8000 \
  -v ~/.cache/huggingface/hub:/root/.cache/huggingface/hub:ro \
  -e HF_HUB_OFFLINE=1 \
  --entrypoint vllm \
  ghcr.io/aeon-7/aeon-vllm-ultimate:2026-06-18-v0.23.0-dflashfix \
  serve nvidia/Qwen3.6-35B-A3B-NVFP4 \
  --host 0.0.0.0 --port 8000 \
  --max-model-len 65536 \
  --gpu-memory-utilization 0.75 \
  --max-num-seqs 32 --max-num-batched-tokens 32768 \
  --moe-backend marlin \
  --attention-backend flash_attn --kv-cache-dtype bfloat16 \
  --speculative-config '{"method": "dflash", "model": "z-lab/Qwen3.6-35B-A3B-DFlash", "num_speculative_tokens": 11}' \
  --enable-prefix-caching \
  --reasoning-parser qwen3 \
  --enable-auto-tool-choice --tool-call-parser qwen3_coder
