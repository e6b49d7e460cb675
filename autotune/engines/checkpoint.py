"""What a checkpoint's config.json or GGUF header means for the knobs. Where it does not say, None or false."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune.engines.values import whole
from autotune.records import ModelFacts

_DTYPES = {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    "bf16": "bfloat16",
    "fp8": "fp8_e4m3",
}
_RECURRENT_KEYS = ("mamba", "linear_conv", "linear_attn", "linear_num", "hybrid_override", "ssm_", "conv_L_cache")
_POOLING_CLASSES = ("ForSequenceClassification", "ForTokenClassification", "RewardModel", "BertModel", "RobertaModel")


def dtype_name(name: object) -> str:
    """The full name of a PyTorch number format."""
    text = str(name).lower().removeprefix("torch.")
    return _DTYPES.get(text, text)


class Checkpoint:
    """A model's architecture and number formats, as its files state them."""

    def __init__(self, facts: ModelFacts) -> None:
        self.known = bool(facts.config)
        self._files, self._header = facts.files, facts.gguf
        outer = facts.config or {}
        # A multimodal checkpoint describes its language model in a section of its own.
        inner = outer.get("text_config") or outer.get("llm_config")
        inner = inner if isinstance(inner, Mapping) else {}
        self._config: dict[str, Any] = {**outer, **{key: value for key, value in inner.items() if value is not None}}
        self.model_types = {str(section.get("model_type")) for section in (outer, inner)}

    @property
    def dtype(self) -> str | None:
        name = self._config.get("dtype") or self._config.get("torch_dtype")
        return dtype_name(name) if name else None

    def count(self, key: str) -> int | None:
        """A size in config.json, such as `hidden_size`."""
        return whole(self._config.get(key))

    @property
    def mtp_layers(self) -> int:
        if self._header is not None:  # a converter may leave out the layers that config.json names
            counts = (count for key, count in self._header.items() if key.endswith(".nextn_predict_layers"))
            return whole(next(counts, 0)) or 0
        keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
        return max(whole(self._config.get(key)) or 0 for key in keys)

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers keep a recurrent state instead of keys and values."""
        layers = f"{self._config.get('layer_types')} {self._config.get('layers_block_type')}"
        return "linear" in layers or "mamba" in layers or any(key.startswith(_RECURRENT_KEYS) for key in self._config)

    @property
    def is_pooling(self) -> bool:
        classes = self._config.get("architectures")
        return isinstance(classes, list) and any(str(name).endswith(_POOLING_CLASSES) for name in classes)

    @property
    def _quantisation(self) -> Mapping[str, Any]:
        section = self._config.get("quantization_config")
        if not isinstance(section, Mapping):
            return {}
        return {**section, **section["quantization"]} if isinstance(section.get("quantization"), Mapping) else section

    @property
    def quantisation(self) -> str | None:
        return str(method).lower() if (method := self._quantisation.get("quant_method")) else None

    @property
    def kv_dtype(self) -> str | None:
        """The KV format that the checkpoint declares, which `auto` then means."""
        scheme = self._quantisation.get("kv_cache_scheme") or self._quantisation.get("kv_cache_quant_algo")
        if not scheme:
            return None
        four_bits = scheme.get("num_bits") == 4 if isinstance(scheme, Mapping) else "fp4" in str(scheme).lower()
        return "nvfp4" if four_bits else "fp8_e4m3"

    @property
    def may_declare_kv(self) -> bool:
        """ModelOpt exports can keep their KV format in a file of their own."""
        return "hf_quant_config.json" in self._files or (self.quantisation or "").startswith("modelopt")
