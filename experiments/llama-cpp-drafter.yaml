# How long, and how confident, should llama.cpp's drafts be? Does code want other values than chat?
recipe: recipes/qwen3-32b-llama-cpp-drafter.yaml
budget: 4h
workloads: [code, chat]
quality: fidelity
space:
  --spec-draft-n-max: [2, 4, 8, 16, 32]
  --spec-draft-p-min: [0.0, 0.5, 0.75, 0.9]
