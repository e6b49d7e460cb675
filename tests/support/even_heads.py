"""Copy a Llama checkpoint with one more group of attention heads, all zero, so that two ranks can share the heads.

SmolLM2-135M has 3 KV heads. The copy has 4, and computes the same. Run it with vLLM's Python: SOURCE DESTINATION.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

source, destination = map(Path, sys.argv[1:])
shutil.copytree(source, destination)
config = json.loads((source / "config.json").read_text())
width = config["hidden_size"] // config["num_attention_heads"]
group = config["num_attention_heads"] // config["num_key_value_heads"]
config["head_dim"] = width
config["num_attention_heads"] += group
config["num_key_value_heads"] += 1
(destination / "config.json").write_text(json.dumps(config))

padding = {
    "q_proj": (0, 0, 0, group * width),
    "k_proj": (0, 0, 0, width),
    "v_proj": (0, 0, 0, width),
    "o_proj": (0, group * width),
}
tensors = load_file(source / "model.safetensors")
padded = {name: pad(tensor, padding.get(name.split(".")[-2], (0, 0))) for name, tensor in tensors.items()}
save_file(padded, destination / "model.safetensors", {"format": "pt"})
