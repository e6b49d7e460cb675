# Known failures. The first entry whose `match` (a regular expression) is found in a line of the log names it.
# blame:
#   settings  (the default) the trial is a crash
#   cache     a stale compile cache: one more boot, on an empty one
#   cold      memory that a cold compile takes only once: one more boot
#   machine   never held against the settings; tried again later
#   memory    the machine's, unless the settings ask for more memory than any that booted
# advice: always given.
# with:   more advice, for settings with that trait: speculation, drafter, no drafter, quantised kv, plain kv.
# knobs:  their values fail together whatever the others are. FLAG stands for the flag that the line names,
#         and KEY for the key of the speculative config that it names.
# fatal:  out of memory. If it is logged in service, the trial is a crash even though the server stays up.
failures:
  - match: No space left on device|Disk quota exceeded
    blame: machine
    advice: Free some disk space on the host; `docker system df` shows what Docker holds.
  - match: (?i)address already in use|port is already allocated|couldn't bind HTTP server socket
    blame: machine
    advice: Another program took the port; the next try uses another.
  - match: >-
      No CUDA GPUs are available|Failed to initialize NVML|Found no NVIDIA driver|GPU has fallen off the bus|CUDA.capable device.s. is/are busy
    blame: machine
    advice: Check `nvidia-smi` on the host, and run `autotune doctor`.
  - match: could not select device driver
    blame: machine
    advice: Docker cannot attach the GPU. Install the NVIDIA Container Toolkit, and restart Docker.
  - match: cluster has no free capacity
    blame: machine
    advice: sparkrun finds no free GPU; `sparkrun status` shows what runs on the cluster.
  - match: is less than desired GPU memory utilization
    blame: memory
    advice: Stop whatever holds the memory, or lower the recipe's memory share.
  - match: Error in memory profiling
    blame: memory
    advice: Another program took or freed memory during the boot; leave the host alone while the study runs.

  - match: expected size \d+==\d+, stride|Failed to load (the )?(AOT )?compiled|(?i:compile cache is (corrupt|stale))
    blame: cache
    advice: It failed on an empty compile cache too. Try `--enforce-eager`, or a newer image.
  - match: (JSONDecodeError|UnpicklingError|EOFError|FileNotFoundError|ImportError).*(torch_compile_cache|inductor|torch_aot_compile)
    blame: cache
    advice: It failed on an empty compile cache too. Try `--enforce-eager`, or a newer image.

  - match: Model architectures \[.*\] (are not supported|failed to be inspected)|does not recognize this architecture|unknown model architecture
    knobs: [speculative_method, speculative.model, model, image]
    advice: This image does not know that architecture; try a newer image.
    with: {drafter: "If it is the drafter's, no token count will work."}
  - match: Unsupported speculative method|unknown speculative (decoding )?type|Unknown speculative algorithm|does not support (EAGLE3|eagle3|DFlash|dflash)
    knobs: [speculative_method, speculative.model, model, image]
    advice: This image has no such speculative method for this model, at any token count. A newer image may.
  - match: not supported for unquantized MoE
    knobs: [speculative_method, speculative.model, --moe-backend]
    advice: This MoE backend takes only quantised weights.
    with: {drafter: 'Give the speculative config its own, as in "moe_backend": "triton".'}
  - match: Selected backend .* is not valid for|No valid attention backend found
    knobs: [--attention-backend, dtype, kv_cache_dtype, speculative_method, speculative.model]
    advice: This attention backend cannot serve these settings. Make `--attention-backend` a knob, or unpin it.
    with: {quantised kv: A 16-bit KV cache suits more backends.}
  - match: unify_kv_cache_spec_page_size
    knobs: [kv_cache_dtype, speculative_method, speculative.model]
    advice: The layers' KV pages differ in size, and this vLLM cannot match them.
    with:
      quantised kv: This kv_cache_dtype causes that; use a 16-bit one.
      plain kv: Try another kv_cache_dtype.
      drafter: A dense drafter on a hybrid model needs vLLM 0.23 or later.
  - match: fp8 tensor core is not supported in fa2 backend
    knobs: [kv_cache_dtype, speculative_method, speculative.model]
    advice: This attention backend has no fp8 KV cache. Set kv_cache_dtype to bfloat16.
    with: {plain kv: The checkpoint implies fp8 unless it is told otherwise.}
  - match: For FP8 input, output must have dtype BF16
    knobs: [dtype, kv_cache_dtype]
    advice: On this GPU an fp8 KV cache needs dtype bfloat16.
  - match: fp8_e5m2 kv-cache is not supported with fp8 checkpoints
    knobs: [kv_cache_dtype]
    advice: Use fp8_e4m3 for the KV cache with this checkpoint.
  - match: KV cache is not supported with MLA|Unsupported cache type
    knobs: [kv_cache_dtype]
    advice: This engine or model has no such KV dtype; take it out of the space.
  - match: Numerical instability|does not support float32
    knobs: [dtype]
    advice: This model cannot run in that dtype; keep dtype at auto.
  - match: "out of resource: (shared memory|registers|threads)"
    advice: A kernel needs more of the GPU's on-chip memory than it has, so freeing the host's will not help. Try another attention or MoE backend.
    with: {quantised kv: A 16-bit KV cache uses other kernels., speculation: So do fewer drafted tokens.}
  - match: block_size \(\d+\) must be <= max_num_batched_tokens|In Mamba cache align mode, block_size
    advice: Raise `--max-num-batched-tokens` to the block size or more, or turn prefix caching off.
  - match: Chunked prefill is required for mamba cache mode
    knobs: [prefix_caching, --enable-chunked-prefill]
    advice: Prefix caching on a hybrid model needs `--enable-chunked-prefill`.
  - match: can only be set with --enable-prefix-caching
    knobs: [prefix_caching, --mamba-block-size]
    advice: Remove `--mamba-block-size` from the recipe, or pin prefix_caching to true.
  - match: async scheduling is only supported with
    knobs: [speculative_method, --async-scheduling]
    advice: Remove `--async-scheduling` from the recipe to try this speculative method.
  - match: does not allow any tokens to be scheduled
    advice: Drafts use up the batch. Raise `--max-num-batched-tokens`, or lower `--max-num-seqs` or the token count.
  - match: must be divisible by n_predict
    knobs: [speculative_method, speculative.model, num_speculative_tokens]
    advice: Keep num_speculative_tokens to multiples of the model's number of MTP layers.
  - match: without speculative model
    knobs: [speculative_method, speculative.model]
    advice: This method needs a drafter; name one as its `model` in the space.
  - match: weights missing from checkpoint|were not initialized from checkpoint|failed to create MTP context
    knobs: [speculative_method, speculative.model]
    advice: The checkpoint lacks these weights.
    with: {drafter: "If they are the drafter's, no token count will work; drop this method from the space."}
  - match: exceeds available Mamba cache
    advice: Lower `--max-num-seqs`.
  - match: To serve at least one request|No available memory for the cache blocks
    blame: cold
    advice: The KV cache does not fit. Shorten `--max-model-len`, or give the server more memory.
    with: {plain kv: An fp8 KV cache needs half as much., drafter: The drafter takes some of it.}
  - match: User-specified max_model_len
    knobs: [--max-model-len]
    advice: The model's context is shorter than `--max-model-len`; lower it.
  - match: User-specified context_length .* is greater than
    knobs: [--context-length, speculative.model]
    advice: The model's context is shorter than `--context-length`; lower it.
    with: {drafter: The drafter's must reach that far too.}
  - match: Value \{\{.* cannot be converted to
    advice: Doubled braces reached the server. Put the JSON in `defaults`, and use it as '{name}' in the command.
  - match: is not compatible with radix cache|extra_buffer is not compatible with
    advice: On a hybrid model SGLang's Mamba strategy must be extra_buffer with the radix cache, and no_buffer without.
  - match: Please try to increase --mem-fraction-static|Raise --mem-fraction-static above
    blame: cold
    advice: The weights leave no room for a KV cache at this `--mem-fraction-static`.
  - match: V cache quantization requires flash_attn|quantized V cache was requested
    knobs: [kv_cache_dtype, --flash-attn]
    advice: A quantised V cache needs flash attention; set `--flash-attn on`, or keep the KV cache at f16.
  - match: "Ninja build failed|Failed to build JIT module|ninja: build stopped"
    blame: cold
    advice: A kernel build failed, most often for lack of memory. Lower MAX_JOBS in the recipe's env.
  - match: CUDA out of memory|CUDA error. out of memory|NV_ERR_NO_MEMORY|NVRM. Out of memory|cudaMalloc failed
    fatal: true
    advice: Lower the memory share, the batch size or the context length.
  - match: (Decode|Prefill) out of memory(?! happened)
    fatal: true
    advice: The KV cache ran out under load. Allow fewer requests at once, or give the server more memory.
    with: {plain kv: An fp8 KV cache holds twice as much., speculation: Each drafted token takes room too.}
  - match: (?i)io_uring.*(not permitted|failed|denied)
    advice: Docker's default seccomp profile forbids io_uring. Install sparkrun here, whose profile allows it, or use another loader.
  - match: an illegal memory access was encountered|unspecified launch failure|device-side assert triggered
    advice: A kernel fault. It may not recur on every boot; avoid these settings.
    with: {speculation: "Speculation often causes it under load, above all with prefix caching."}
  - match: RPC call to \w+ timed out
    advice: The engine hung, as it can on a host that is short of memory.
    with: {speculation: Speculation with prefix caching can do this too.}
  - match: unrecognized arguments|the argument has been removed|error. invalid argument|invalid choice|error. ambiguous option|was removed in SGLang
    knobs: [FLAG]
    advice: This build of the server does not know that flag or value; check its `--help`.
  - match: '^ValidationError: \w+: (Unexpected keyword argument|Input should be)'
    knobs: [KEY]
    advice: This build of the server does not take that key or value in a JSON flag. Leave it out, or try a newer image.
  - match: GatedRepoError|Cannot access gated repo
    advice: Accept the model's licence on its hub page, and set HF_TOKEN.
  - match: LocalEntryNotFoundError|RepositoryNotFoundError|Cannot find an appropriate cached snapshot|failed to open GGUF file
    advice: The weights are not where the server looks. Check the model's name or path, and fetch it on the host.
  - match: ": command not found|executable file not found"
    advice: The image or the host lacks this program; check the recipe's container and command.
  - match: exec format error
    advice: The image is for another architecture; a Spark needs an arm64 one.

# An error that no entry above names is known by where it was raised: `match` is sought in its traceback.
places:
  - match: ^self\.(drafter|speculator)\.load_model\(|^self\.draft_runner\.model\.set_embed_and_head\(
    knobs: [speculative_method, speculative.model, model, image]
    advice: The drafter's weights did not load, so no token count will work. Check that it is made for this model, or try a newer image.

# An echo that tells of the engine's death, with no error before it.
killed:
  match: 'Engine core initialization failed|EngineDeadError|died unexpectedly|exited unexpectedly|exit code:? -9\b'
  fatal: true
  advice: The kernel does that when memory runs out; `dmesg` on the host says if it did. Lower the memory share or the batch size.

# Errors that only report an earlier one.
echoes:
  - Engine core initialization failed|See root cause above|EngineDeadError|EngineCore (failed to start|encountered)
  - WorkerProc (initialization failed|failed to start|hit an exception)|died unexpectedly|exited unexpectedly
  - 'SIGQUIT received|^EOFError in _recv$|(crashed with |during initialization \()exit code:? -9\b'
  - Received sigquit|Scheduler hit an exception|exiting due to model loading error|AsyncLLM output_handler failed
  - Error in (chat )?completion stream generator|Exception in ASGI application|Dumping (input data|scheduler)
  - Serve process (exited immediately|failed to start)
  - Traceback \(most recent|During handling of the above|The above exception was|CancelledError|KeyboardInterrupt

# What a node of a cluster says when another has gone, and when another has stopped answering. Any other error in the
# cluster comes before these. If no node says more than the first kind, the network is at fault.
lost_peer:
  - Connection (closed|reset) by (remote )?peer|Broken pipe|No route to host|Network is unreachable|Connection timed out
  - DistNetworkError|Failed to recv, got|TCPStore|ncclRemoteError|remote process exited or there was a network error
waited_for_peer:
  - RPC call to \w+ timed out|Watchdog caught collective operation timeout|Timed out (waiting|after)|DistStoreError
  - ActorDiedError|RayChannelTimeoutError|ActorUnavailableError

# Errors that healthy servers log too.
harmless:
  - Failed to advance FSM|Failed to import Triton kernels|Error retrieving safetensors|Unable to register cu\w+ factory
  - ^Ignore import error when loading
  - ', in _has_module$' # a frame, which makes its whole traceback harmless
  - pip's dependency resolver|leaked (semaphore|shared_memory)|destroy_process_group
  - Manifest discovery failed|git clone failed|SSH script <- .* FAILED
  - ^Free memory on device .* Desired GPU memory

# The server's real start. Errors before it are those of optional imports.
starts:
  - "non-default args:|server_args=(ServerArgs|\\{)"
  - Nothing above blocks the launch # sparkrun, after its remarks on the recipe

# A boot that logs one of these was compiling, which takes memory that the next boot will not need.
compiling:
  - "Compiling a graph for|Dynamo bytecode transform|[Aa]utotuning process starts|ninja: "

# A boot that gets this far has survived every error before it.
milestones:
  - Loading weights took|Model loading took|Graph capturing finished|Application startup complete
  - Load weight end|CUDA graph end|The server is fired up|server is listening on
