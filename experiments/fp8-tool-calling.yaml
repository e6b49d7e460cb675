# Which of dtype, fp8 KV, prefix caching and MTP shorten an agent's turns on Qwen3.6-35B-A3B-FP8 and spare its tool calls?
recipe: recipes/qwen3.6-35b-a3b-fp8.yaml
budget: 8h
workloads: [agent]
objectives: [latency, quality]
quality: tools
space:
  dtype: [auto, float16]
  kv_cache_dtype: [auto, fp8_e4m3]
  prefix_caching: [false, true]
  speculative_method:
    none:
    mtp: {num_speculative_tokens: {low: 1, high: 3}}
