# How long, and how confident, should llama.cpp's drafts be? Do new code, edits and chat want different values?
recipe: recipes/qwen3-32b-llama-cpp-drafter.yaml
budget: 4h
workloads: [new-code, code, chat]
objectives: [latency, quality]
quality: fidelity
space:
  --spec-draft-n-max: [2, 4, 8, 16, 32]
  --spec-draft-p-min: [0.0, 0.5, 0.75, 0.9]
