# How much is computed at once. Use it with a workload that has several streams or long prompts.
vllm:
  --max-num-seqs: [4, 16, 64]
  --max-num-batched-tokens: [4096, 8192, 16384, 32768]

sglang:
  --max-running-requests: [4, 16, 48]
  --chunked-prefill-size: [2048, 4096, 8192, 16384]

# --parallel is left out: it divides the context between the slots.
llama_cpp:
  --batch-size: [2048, 4096]
  --ubatch-size: [256, 512, 1024, 2048]
