# How many tokens should DFlash draft for the AutoRound INT4 model on the arena workload, if it should draft at all?
recipe: recipes/qwen3.6-35b-a3b-int4-dflash.yaml
budget: 6h
workloads: [arena]
objectives: [latency, speed, quality]
quality: tools
space:
  speculative_method:
    none:
    dflash: {model: z-lab/Qwen3.6-35B-A3B-DFlash, num_speculative_tokens: {low: 2, high: 15}}
