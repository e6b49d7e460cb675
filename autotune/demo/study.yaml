# The study that `autotune demo` runs. To change it, edit a copy and give that to `autotune study start`.
recipe: smollm2.yaml
trials: 20   # at most; a noisy machine needs more fresh boots to confirm a gain
quick: true
quality: fidelity
temperature: 0   # as a tool that applies edits would ask
workloads:
  - {name: code, concurrency: [1], max_tokens: 48}   # small edits to code, whose replies repeat much of the prompt
space:
  speculative_method:
    none:
    ngram: {num_speculative_tokens: 48}   # drafts copied from the prompt; llama.cpp leaves this off
  kv_cache_dtype: [f16, q8_0, q4_0]       # fewer bits save memory, and can cost quality
