"""A decoder's config.json as GGUF's keys. A setting that llama.cpp would ignore is refused."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from graft.core.config import validate
from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.export.gguf.rope import Count, Rope
from graft.models.folder import Model

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}

# What transformers assumes where config.json is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_DEFAULTS: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class Decoder(BaseModel):
    """The part of config.json that decides what the model computes."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[Count, Field(le=512)]  # llama.cpp's limit
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rms_norm_eps: float = Field(1e-6, ge=0, lt=1)
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    rope: Rope

    @property
    def architecture(self) -> str:
        return ARCHITECTURES[self.model_type]

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def keys(self) -> Json:
        keys = {
            "vocab_size": self.vocab_size,
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            **self.rope.keys(),
        }
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}


def read_decoder(model: Model) -> Decoder:
    if not model.stored_config:
        _ = model.stored  # if this is no model at all, the reader says best what it is
    kind = model.stored_config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        what = f"is of the type `{kind}`" if kind else "has no config.json with a model_type"
        cause = f"{model.name} {what}, and graft writes GGUF only for {', '.join(ARCHITECTURES)}."
        raise InputError(cause, "Export it with --format hf, and try llama.cpp's convert_hf_to_gguf.py on that.")
    config = _DEFAULTS[kind] | model.raw_config
    decoder = validate(Decoder, config | {"rope": _rope_settings(config)}, f"{model.name}/config.json, for GGUF")
    if unsupported := _unsupported(decoder):
        cause = f"{model.name} has {unsupported}, which llama.cpp's `{decoder.architecture}` does not implement."
        raise InputError(cause, "Export it with --format hf.")
    window = decoder.sliding_window if kind == "mistral" or decoder.use_sliding_window else None
    if window and window < decoder.max_position_embeddings:
        warn(f"llama.cpp ignores the sliding window of {model.name}, so its results differ after {window:,} tokens.")
    return decoder


def _rope_settings(config: Json) -> object:
    """transformers 4 and 5 spell them differently."""
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    for part in (config.get("rope_parameters") or {}, config.get("rope_scaling") or {}):
        if not isinstance(part, dict):
            return part
        rope |= {key: value for key, value in part.items() if value is not None}
    implied = {"rope_type": rope.get("type", "default")}
    return implied | {"original_max_position_embeddings": config["max_position_embeddings"]} | rope


def _unsupported(decoder: Decoder) -> str | None:
    if decoder.head_size % 2 or not decoder.head_size:
        return f"heads of size {decoder.head_size}"
    if decoder.architecture != "llama" and decoder.rope.rope_type == "llama3":
        return "llama3 rope"
    if decoder.architecture == "qwen2" and decoder.head_size * decoder.num_attention_heads != decoder.hidden_size:
        return "a head_dim of its own"
    if decoder.architecture == "qwen3" and decoder.attention_bias:
        return "attention biases"
    return None
