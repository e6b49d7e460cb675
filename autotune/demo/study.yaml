# The study that `autotune demo` runs. To change it, edit a copy and give that to `autotune study start`.
recipe: smollm2.yaml
trials: 12
quick: true
quality: fidelity
workloads: [code]
space:
  dtype: [f32, q8_0, q4_0]          # q8_0 is faster; q4_0 damages the answers
  kv_cache_dtype: [f16, q8_0]
  prefix_caching: [false, true]
  speculative_method:
    none:
    ngram-simple: {num_speculative_tokens: [16, 48]}
    mtp: {num_speculative_tokens: 2}   # crashes: this model has no MTP layers
