# DFlash with 11 tokens or MTP, from 1 to 32 streams? Both sides have the recipe's 65,536 context, image and backend.
recipe: recipes/qwen3.6-35b-a3b-nvfp4-dflash.sh
untrusted: true
budget: 6h
workloads: [chat]
concurrency: [1, 2, 4, 8, 16, 32]
objectives: [latency, throughput, quality]
quality: tools
space:
  speculative_method:
    dflash: {model: z-lab/Qwen3.6-35B-A3B-DFlash, num_speculative_tokens: 11}
    mtp: {moe_backend: triton, num_speculative_tokens: [2, 3]}
