# The study that `autotune demo` runs. To change it, edit a copy and give that to `autotune study start`.
recipe: smollm2.yaml
trials: 16
quick: true
quality: fidelity
workloads:
  - {name: code, concurrency: [1], max_tokens: 64}   # long enough for a whole draft
space:
  dtype: [f32, q8_0]            # q8_0 is faster
  kv_cache_dtype: [f16, q4_0]   # q4_0 damages the answers
  prefix_caching: [false, true]
  speculative_method:
    none:
    ngram-simple: {num_speculative_tokens: [32, 48]}   # this build checks a draft quickly only from 32 tokens up
    mtp: {num_speculative_tokens: 2}                   # crashes: the model has no MTP layers
