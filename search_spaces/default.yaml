# The five named knobs. The recipe's own values and the knobs of diagnosed faults join them.
# What the model cannot do is left out.
dtype: [auto, float16]
kv_cache_dtype: [auto, fp8_e4m3]
prefix_caching: [false, true]
speculative_method:
  none:
  mtp: {num_speculative_tokens: {low: 1, high: 4}}
  ngram: {num_speculative_tokens: [3, 6]}

llama_cpp:
  dtype: [q8_0, q4_k_m, q4_0]
  kv_cache_dtype: [f16, q8_0, q4_0]
  speculative_method:
    none:
    mtp: {num_speculative_tokens: {low: 1, high: 4}}
    ngram: {num_speculative_tokens: [16, 48]}
