# Methods and token counts in depth. Prefix caching is here because the two together can damage a hybrid model.
prefix_caching: [false, true]
speculative_method:
  none:
  mtp: {num_speculative_tokens: {low: 1, high: 6}}
  ngram: {num_speculative_tokens: [2, 4, 6, 8]}

llama_cpp:
  speculative_method:
    none:
    mtp: {num_speculative_tokens: {low: 1, high: 6}}
    ngram: {num_speculative_tokens: [8, 16, 32, 48]}
    ngram-map-k: {num_speculative_tokens: [16, 48]}
    ngram-mod: {num_speculative_tokens: [32, 64]}
