# Which of dtype, fp8 KV, prefix caching and MTP make Qwen3.6-35B-A3B-FP8 faster without hurting its tool calls?
recipe: recipes/qwen3.6-35b-a3b-fp8.yaml
budget: 8h
workloads: [agent]
quality: tools
space:
  dtype: [auto, float16]
  kv_cache_dtype: [auto, fp8_e4m3]
  prefix_caching: [false, true]
  speculative_method:
    none:
    mtp: {num_speculative_tokens: {low: 1, high: 3}}
