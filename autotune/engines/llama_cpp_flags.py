"""llama-server's many spellings, with some older ones that it has dropped."""

from __future__ import annotations

import re

from autotune.engines.arguments import Syntax

BUILD = 9222  # whose spellings are written

# A bar or a new line ends a flag. Its full name comes first.
_SINGLE = """
    --model -m | --hf-repo -hf -hfr | --hf-file -hff | --model-url -mu | --alias -a | --host | --port | --api-key
    --ctx-size -c | --parallel -np | --batch-size -b | --ubatch-size -ub | --threads -t | --threads-batch -tb
    --n-gpu-layers -ngl --gpu-layers | --n-cpu-moe -ncmoe | --predict -n --n-predict | --seed -s | --split-mode -sm
    --cache-type-k -ctk | --cache-type-v -ctv | --cache-ram -cram | --cache-reuse | --override-tensor -ot
    --mmproj -mm | --verbosity -lv --log-verbosity | --ctx-checkpoints -ctxcp --swa-checkpoints | --spec-type
    --spec-draft-model -md --model-draft | --spec-draft-hf -hfd -hfrd --hf-repo-draft
    --spec-draft-n-max --draft --draft-n --draft-max | --spec-draft-n-min --draft-min --draft-n-min
    --spec-draft-p-min --draft-p-min | --spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft
    --spec-draft-type-k -ctkd --cache-type-k-draft | --spec-draft-type-v -ctvd --cache-type-v-draft
    --spec-draft-threads -td --threads-draft | --spec-draft-device -devd --device-draft
    --spec-draft-p-split --draft-p-split | --spec-draft-threads-batch -tbd --threads-batch-draft | --device -dev
    --spec-draft-override-tensor -otd --override-tensor-draft | --spec-draft-n-cpu-moe -ncmoed --n-cpu-moe-draft
    --tensor-split -ts | --main-gpu -mg | --cpu-mask -C | --cpu-range -Cr | --fit-target -fitt | --fit-ctx -fitc
    --checkpoint-every-n-tokens -cpent | --slot-prompt-similarity -sps | --temp --temperature | --timeout -to
    --docker-repo -dr | --models-dir | --models-preset
"""
_ON_OFF = "--flash-attn -fa | --fit -fit | --reasoning -rea | --log-colors"
_ON_BY_DEFAULT = """
    --cache-prompt | --mmap | --kv-offload -kvo | --cont-batching -cb | --warmup | --repack | --op-offload | --slots
    --webui --ui | --jinja | --mmproj-auto | --mmproj-offload | --prefill-assistant | --cache-idle-slots | --escape
"""
_OFF_BY_DEFAULT = """
    --metrics | --mlock | --swa-full | --offline | --embedding --embeddings | --rerank --reranking | --cpu-moe -cmoe
    --backend-sampling -bs | --spec-default | --check-tensors | --ignore-eos | --props | --log-disable | --special
"""
_OTHER_SWITCHES = "--kv-unified -kvu | --context-shift | --direct-io -dio | --perf | --log-prefix | --log-timestamps"
_NEGATIVES = "--kv-offload -nkvo | --cont-batching -nocb | --repack -nr | --kv-unified -no-kvu | --direct-io -ndio"
# The variable that stands in for each flag, after LLAMA_ARG_.
_VARIABLES = """
    --model MODEL | --hf-repo HF_REPO | --hf-file HF_FILE | --host HOST | --port PORT | --ctx-size CTX_SIZE
    --parallel N_PARALLEL | --batch-size BATCH | --ubatch-size UBATCH | --threads THREADS | --flash-attn FLASH_ATTN
    --cache-type-k CACHE_TYPE_K | --cache-type-v CACHE_TYPE_V | --cache-prompt CACHE_PROMPT | --spec-type SPEC_TYPE
    --spec-draft-model SPEC_DRAFT_MODEL | --spec-draft-hf SPEC_DRAFT_HF_REPO | --spec-draft-n-max SPEC_DRAFT_N_MAX
    --spec-draft-n-min SPEC_DRAFT_N_MIN | --n-gpu-layers N_GPU_LAYERS | --api-prefix API_PREFIX
    --model-url MODEL_URL | --docker-repo DOCKER_REPO | --models-preset MODELS_PRESET | --fit FIT
    --fit-target FIT_TARGET
"""


def _flags(*tables: str) -> dict[str, list[str]]:
    rows = [row.split() for table in tables for row in re.split(r"[|\n]", table) if row.strip()]
    return {row[0]: row[1:] for row in rows}


SYNTAX = Syntax(
    program=r"(.*/)?llama-server|server?",
    additive=frozenset({"--spec-type"}),
    single=frozenset(_flags(_SINGLE)),
    on_off=frozenset(_flags(_ON_OFF)),
    switches={
        **dict.fromkeys(_flags(_ON_BY_DEFAULT), True),
        **dict.fromkeys(_flags(_OFF_BY_DEFAULT), False),
        **dict.fromkeys(_flags(_OTHER_SWITCHES)),
    },
    defaults={"--flash-attn": "auto", "--batch-size": 2048, "--ubatch-size": 512},
    aliases={
        alias: name
        for name, aliases in _flags(_SINGLE, _ON_OFF, _ON_BY_DEFAULT, _OFF_BY_DEFAULT, _OTHER_SWITCHES).items()
        for alias in aliases
    },
    negatives={short: name for name, (short,) in _flags(_NEGATIVES).items()},
    variables={flag: f"LLAMA_ARG_{name}" for flag, (name,) in _flags(_VARIABLES).items()},
    equals=False,
)
