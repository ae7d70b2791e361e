"""What graft knows of one model type, and the reading of a config that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from graft.core.config import validate
from graft.core.errors import InputError
from graft.models.architecture import Activation, Architecture, Attention, Experts, Layer, Mlp
from graft.models.rope import Rope, RopeType
from graft.models.stored_layout import PLAIN_LAYOUTS, Stored, TensorLayout, renamed

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
MAX_HEAD_DIM = 4096
MAX_EXPERTS = 4096
RESTORE_CONFIG = "Restore the model's original config.json."

COMMON_KEYS = frozenset(
    {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"}
    | {"num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "rope_parameters"}
    | {"tie_word_embeddings"}
)
EXPERT_KEYS = frozenset({"num_experts_per_tok", "router_aux_loss_coef", "output_router_logits"})


@dataclass(frozen=True)
class Family:
    """A type of text decoder. `read` takes transformers' config object, in which every default is resolved."""

    model_class: str
    read: Callable[[Any], Architecture]
    keys: frozenset[str]  # the config keys that `read` accounts for, beside COMMON_KEYS
    stored: tuple[tuple[Stored, ...], ...] = ((),)  # each way in which its files may differ from the parameter table
    layouts: tuple[TensorLayout, ...] = PLAIN_LAYOUTS  # their prefixes, without a wrapper
    # Returns the starts of the names of tensors that transformers ignores, such as draft layers. graft carries them.
    unused: Callable[[Architecture, TensorLayout], tuple[str, ...]] = lambda architecture, layout: ()
    partial_rope: bool = False  # whether transformers' model can turn only the start of each head


@dataclass(frozen=True)
class Wrapper:
    """A type of multimodal model. graft runs its text decoder, and carries its other modules along unchanged."""

    model_class: str
    layouts: tuple[TensorLayout, ...]
    keys: frozenset[str]  # config keys that concern only the other modules
    overrides: Mapping[str, Any] = field(default_factory=dict)  # where it differs from its decoder's own class


NESTED_LAYOUT = TensorLayout("model.language_model.")
# transformers loads the wrappers that descend from LLaVA from each of these layouts.
LLAVA_LAYOUTS = (
    TensorLayout("language_model.model.", "language_model."),
    NESTED_LAYOUT,
    TensorLayout("language_model.", "language_model."),
)

GATE, UP, DOWN = (f"mlp.experts.{name}_proj.weight" for name in ("gate", "up", "down"))
SPLIT_EXPERTS = renamed({param.replace("experts.", "experts.*."): param for param in (GATE, UP, DOWN)})
FUSED_EXPERTS = (Stored("mlp.experts.gate_up_proj", (GATE, UP)), Stored("mlp.experts.down_proj", (DOWN,)))


def read_decoder(config: Any, layers: list[Layer], norm_eps: float | None = None) -> Architecture:
    """Reads what all families share with Llama, around these layers."""
    num_layers = count(config, "num_hidden_layers")
    if len(layers) != num_layers:
        raise InputError(f"`layer_types` has {len(layers)} entries for {num_layers} layers.", RESTORE_CONFIG)
    return Architecture(
        model_type=config.model_type,
        vocab_size=count(config, "vocab_size"),
        hidden_size=count(config, "hidden_size"),
        max_position_embeddings=count(config, "max_position_embeddings"),
        norm_eps=float(config.rms_norm_eps if norm_eps is None else norm_eps),
        tie_word_embeddings=bool(config.tie_word_embeddings),
        layers=tuple(layers),
    )


def dense_layers(config: Any, layer_types: list[str] | None = None, mlp: Mlp | None = None) -> list[Layer]:
    """Returns layers like Llama's. Without `layer_types`, every layer sees the whole context."""
    mlp = mlp or read_mlp(config)
    return [Layer(attention, mlp=mlp) for attention in read_attentions(config, layer_types)]


def all_sliding(config: Any) -> list[str]:
    """Returns the layer types of a model in which `sliding_window`, if it is set, holds for every layer."""
    return [SLIDING] * count(config, "num_hidden_layers")


def read_attentions(config: Any, layer_types: list[str] | None = None) -> list[Attention]:
    layer_types = layer_types or [FULL] * count(config, "num_hidden_layers")
    by_type = {layer_type: read_attention(config, layer_type) for layer_type in dict.fromkeys(layer_types)}
    return [by_type[layer_type] for layer_type in layer_types]


def read_attention(config: Any, layer_type: str) -> Attention:
    if layer_type not in (FULL, SLIDING):
        cause = f"`layer_types` holds `{layer_type}`, which is not implemented."
        raise InputError(cause, "Use a model with only full_attention and sliding_attention layers.")
    heads, kv_heads = count(config, "num_attention_heads"), count(config, "num_key_value_heads")
    head_dim = count(config, "head_dim") if getattr(config, "head_dim", None) else count(config, "hidden_size") // heads
    if heads % kv_heads or head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise InputError(f"{heads} heads of size {head_dim} do not fit {kv_heads} key-value heads.", RESTORE_CONFIG)
    slides = layer_type == SLIDING and config.sliding_window is not None
    window = count(config, "sliding_window") if slides else None
    return Attention(heads, kv_heads, head_dim, head_dim**-0.5, _rope(config, layer_type, head_dim), window)


def attention_biases(config: Any) -> tuple[str, ...]:
    return ("q_proj", "k_proj", "v_proj", "o_proj") if config.attention_bias else ()


def read_mlp(config: Any, activation: str | None = None, bias: bool = False) -> Mlp:
    return Mlp(count(config, "intermediate_size"), read_activation(activation or config.hidden_act), bool(bias))


def read_experts(
    config: Any, size_key: str, activation: Activation, top_k_key: str = "num_experts_per_tok", **settings: Any
) -> Experts:
    num_experts, top_k = count(config, "num_experts"), count(config, top_k_key)
    if not top_k <= num_experts <= MAX_EXPERTS:
        cause = f"`{top_k_key}` is {top_k}, of {num_experts:,} experts. There may be at most {MAX_EXPERTS:,}."
        raise InputError(cause, RESTORE_CONFIG)
    return Experts(num_experts, top_k, count(config, size_key), activation, **settings)


def read_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        cause = f"the activation `{name}` is not implemented."
        raise InputError(cause, f"Use a model with one of: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def count(config: Any, key: str) -> int:
    """Returns a setting that must be a positive integer."""
    value = getattr(config, key)
    if type(value) is not int or not 0 < value <= 2**31:
        raise InputError(f"`{key}` cannot be {value!r}.", RESTORE_CONFIG)
    return value


def _rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters) or {}
    stated = {key: value for key, value in parameters.items() if value is not None}
    rope_type, original = stated.get("rope_type"), stated.get("original_max_position_embeddings")
    if rope_type not in get_args(RopeType):
        cause = f"`rope_type: {rope_type}` is not implemented."
        raise InputError(cause, f"Use a model with one of: {', '.join(get_args(RopeType))}.")
    if rope_type in ("yarn", "longrope") and type(original) is int and original > 0:
        stated.setdefault("factor", config.max_position_embeddings / original)
    stated["truncate"] = bool(config.rope_parameters.get("truncate", True))  # transformers never looks in a layer type
    if config.model_type != "ministral3":
        stated.pop("llama_4_scaling_beta", None)
    rope = validate(Rope, stated, "`rope_parameters`")

    pairs, odd = divmod(rope.rotary_dim(head_dim), 2)
    if odd or not pairs:
        cause = f"`partial_rotary_factor: {rope.partial_rotary_factor}` does not fit heads of size {head_dim}."
        raise InputError(cause, RESTORE_CONFIG)
    if rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == pairs:
        raise InputError(f"`short_factor` and `long_factor` must each hold {pairs} numbers.", RESTORE_CONFIG)
    return rope
