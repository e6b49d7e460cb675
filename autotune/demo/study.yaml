# The study that `autotune demo` runs. To change it, edit a copy and give that to `autotune study start`.
recipe: smollm2.yaml
trials: 12
quick: true
quality: fidelity
workloads:
  - {name: agent, concurrency: [1]}   # turns that share a long prefix, as a coding agent's do
space:
  prefix_caching: [false, true]   # the recipe has it off, so every turn reads the prefix again
  dtype: [f32, q8_0]              # q8_0 writes faster
  kv_cache_dtype: [f16, q4_0]     # q4_0 damages the answers
