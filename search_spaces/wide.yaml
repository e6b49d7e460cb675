# The named knobs, batching and the attention backend together: a space for eight hours or more.
dtype: [auto, float16]
kv_cache_dtype: [auto, fp8_e4m3, fp8_e5m2]
prefix_caching: [false, true]
speculative_method:
  none:
  mtp: {num_speculative_tokens: {low: 1, high: 6}}
  ngram: {num_speculative_tokens: [2, 4, 8]}

vllm:
  --attention-backend: [FLASHINFER, FLASH_ATTN, TRITON_ATTN]
  --max-num-seqs: [4, 16, 64]
  --max-num-batched-tokens: [4096, 8192, 16384, 32768]

sglang:
  --attention-backend: [flashinfer, triton]
  --max-running-requests: [4, 16, 48]
  --chunked-prefill-size: [2048, 4096, 8192, 16384]

llama_cpp:
  dtype: [bf16, f16, q8_0, q6_k, q5_k_m, q4_k_m, q4_0]
  kv_cache_dtype: [f16, q8_0, q8_0/q4_0, q4_0]
  speculative_method:
    none:
    mtp: {num_speculative_tokens: {low: 1, high: 6}}
    ngram: {num_speculative_tokens: [8, 16, 48]}
    ngram-mod: {num_speculative_tokens: [32, 64]}
  --flash-attn: ["on", "off"]
  --ubatch-size: [256, 512, 1024, 2048]
