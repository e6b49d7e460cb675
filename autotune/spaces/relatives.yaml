# Drafters and checkpoints that others serve, under the public source that names each. Which model one belongs to, and
# a drafter's method, are read from its name. `tokens` is the count that the source uses; `engine` the only one it fits.
github.com/z-lab/dflash (README):
  z-lab/Qwen3.5-4B-DFlash:
  z-lab/Qwen3.5-9B-DFlash:
  z-lab/Qwen3.5-27B-DFlash: {tokens: 15}
  z-lab/Qwen3.5-35B-A3B-DFlash: {tokens: 15}
  z-lab/Qwen3.5-122B-A10B-DFlash:
  z-lab/Qwen3-Coder-Next-DFlash:
  z-lab/Qwen3-Coder-30B-A3B-DFlash:
  z-lab/Qwen3-4B-DFlash-b16: {tokens: 15}
  z-lab/Qwen3-8B-DFlash-b16: {tokens: 15}
  z-lab/gpt-oss-20b-DFlash:
  z-lab/gpt-oss-120b-DFlash:
  z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat:

github.com/vllm-project/recipes/pull/837:
  incoai/Qwen3.8-27B-DFlash2: {tokens: 7}

github.com/spark-arena/eugr-recipes:
  z-lab/Qwen3.6-35B-A3B-DFlash: {tokens: 15}
  google/gemma-4-26B-A4B-it-assistant: {tokens: 4}
  nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DSpark: {tokens: 7, engine: vllm}
  Qwen/Qwen3.5-35B-A3B-FP8:
  Qwen/Qwen3.6-35B-A3B-FP8:
  nvidia/Qwen3.6-35B-A3B-NVFP4:
  Intel/Qwen3.5-122B-A10B-int4-AutoRound:
  Qwen/Qwen3-Coder-Next-FP8:
  nvidia/Gemma-4-26B-A4B-NVFP4:

github.com/spark-arena/recipe-registry:
  z-lab/Qwen3.6-27B-DFlash: {tokens: 15}
  Qwen/Qwen3.6-27B-FP8:
  cyankiwi/gemma-4-26B-A4B-it-AWQ-4bit:

github.com/mfellner/sparkrun-recipes:
  unsloth/Qwen3.6-35B-A3B-NVFP4:

github.com/styles01/sparkrun-recipes:
  Doopeworld/Qwen3.8-27B-DSpark-vLLM: {tokens: 14, engine: vllm}
  RadixArk/Qwen3.8-27B-DSpark: {tokens: 7, engine: sglang}
  poolside/Laguna-S-2.1-DFlash: {tokens: 7}
  Qwen/Qwen3.8-27B-FP8:
  unsloth/Qwen3.8-27B-NVFP4:
  RadixArk/Qwen3.8-27B-NVFP4:
