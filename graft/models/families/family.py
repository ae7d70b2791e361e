"""What graft knows of one model type, and the reading of a config that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from graft.core.config import validate
from graft.core.errors import InputError
from graft.models.architecture import Architecture, AttentionSpec
from graft.models.params import TensorLayout
from graft.models.rope import Rope, RopeType

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ACTIVATIONS: dict[str, Any] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
MAX_HEAD_DIM = 4096
RESTORE_CONFIG = "Restore the model's original config.json."
SUPPORTED_ROPE = "Use a model with default, linear or llama3 RoPE."

_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings")
COMMON_KEYS = frozenset(
    {*_SIZE_KEYS, "num_hidden_layers", "num_key_value_heads", "head_dim", "rms_norm_eps", "rope_parameters"}
    | {"tie_word_embeddings", "attention_dropout"}
)


@dataclass(frozen=True)
class Family:
    """A type of text decoder. `read` takes transformers' config object, in which every default is resolved."""

    model_class: str
    read: Callable[[Any], Architecture]
    keys: frozenset[str]  # the config keys that `read` accounts for, beside COMMON_KEYS


@dataclass(frozen=True)
class Wrapper:
    """A type of multimodal model. graft runs its text decoder, and carries its other modules along unchanged."""

    model_class: str
    layouts: tuple[TensorLayout, ...]
    keys: frozenset[str]  # config keys that concern only the other modules
    overrides: Mapping[str, Any] = field(default_factory=dict)  # where it differs from its decoder's own class


# transformers loads the wrappers that descend from LLaVA from each of these layouts.
LLAVA_LAYOUTS = (
    TensorLayout("language_model.model.", "language_model."),
    TensorLayout("model.language_model."),
    TensorLayout("language_model.", "language_model."),
)


def read_decoder(config: Any, layer_types: list[str] | None = None, activation: str | None = None) -> Architecture:
    """Reads what all families share with Llama. Without `layer_types`, every layer sees the whole context."""
    sizes = {key: _count(key, getattr(config, key)) for key in _SIZE_KEYS}
    heads, num_layers = sizes["num_attention_heads"], _count("num_hidden_layers", config.num_hidden_layers)
    kv_heads = _count("num_key_value_heads", config.num_key_value_heads)
    head_dim = _count("head_dim", getattr(config, "head_dim", None) or sizes["hidden_size"] // heads)
    if heads % kv_heads or head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise InputError(f"{heads} heads of size {head_dim} do not fit {kv_heads} key-value heads.", RESTORE_CONFIG)
    activation = activation or config.hidden_act
    if activation not in ACTIVATIONS:
        cause = f"the activation `{activation}` is not implemented."
        raise InputError(cause, f"Use a model with one of: {', '.join(ACTIVATIONS)}.")
    layer_types = layer_types or ["full_attention"] * num_layers
    if len(layer_types) != num_layers:
        raise InputError(f"`layer_types` has {len(layer_types)} entries for {num_layers} layers.", RESTORE_CONFIG)
    specs = {layer_type: _attention_spec(config, layer_type) for layer_type in dict.fromkeys(layer_types)}
    return Architecture(
        model_type=config.model_type,
        vocab_size=sizes["vocab_size"],
        hidden_size=sizes["hidden_size"],
        intermediate_size=sizes["intermediate_size"],
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=sizes["max_position_embeddings"],
        rms_norm_eps=float(config.rms_norm_eps),
        tie_word_embeddings=bool(config.tie_word_embeddings),
        activation=ACTIVATIONS[activation],
        query_scale=head_dim**-0.5,
        layers=tuple(specs[layer_type] for layer_type in layer_types),
    )


def _attention_spec(config: Any, layer_type: str) -> AttentionSpec:
    if layer_type not in ("full_attention", "sliding_attention"):
        cause = f"`layer_types` holds `{layer_type}`, which is not implemented."
        raise InputError(cause, "Use a model with only full_attention and sliding_attention layers.")
    rope = _rope(config.rope_parameters.get(layer_type, config.rope_parameters))
    if layer_type == "full_attention" or config.sliding_window is None:
        return AttentionSpec(rope)
    return AttentionSpec(rope, _count("sliding_window", config.sliding_window))


def _rope(parameters: dict[str, Any]) -> Rope:
    stated = {key: value for key, value in parameters.items() if value is not None}
    if stated.get("partial_rotary_factor", 1) != 1:
        cause = f"`partial_rotary_factor: {stated['partial_rotary_factor']}` (partial RoPE) is not implemented."
        raise InputError(cause, "Use a model that rotates whole heads.")
    if stated.get("rope_type") not in get_args(RopeType):
        cause = f"`rope_type: {stated.get('rope_type')}` is not implemented."
        raise InputError(cause, SUPPORTED_ROPE)
    return validate(Rope, stated, "`rope_parameters`")


def _count(key: str, value: object) -> int:
    if type(value) is not int or not 0 < value <= 2**31:
        raise InputError(f"`{key}` cannot be {value!r}.", RESTORE_CONFIG)
    return value
