# What the KV cache holds, and whether prefixes are reused.
kv_cache_dtype: [auto, fp8_e4m3, fp8_e5m2]
prefix_caching: [false, true]

llama_cpp:
  kv_cache_dtype: [f16, q8_0, q8_0/q4_0, q4_0]  # keys/values
