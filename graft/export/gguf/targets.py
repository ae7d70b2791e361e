"""llama.cpp's architectures: what each can compute, and the keys that only it reads.

Much of what a config states is fixed in llama.cpp's code. These are the facts of its build 9222.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from graft.core.storage import Json
from graft.models.architecture import Activation, Architecture


def _always(architecture: Architecture, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Target:
    """One of llama.cpp's architectures. The defaults are those of most."""

    name: str
    activation: Activation = "silu"
    biases: bool = False  # whether its projections may have them
    any_head_dim: bool = True  # else the heads together must be as wide as the hidden states
    head: Literal["optional", "required", "tied"] = "optional"  # whether the file holds the output matrix
    # How the file says which layers have a sliding window: not at all, by the period of the others, or one by one.
    windows: Literal["ignored", "periodic", "listed"] = "ignored"
    # The RoPE of sliding layers: that of the others, or unscaled, with their `rope_theta` or with one of its own.
    sliding_rope: Literal["same", "unscaled", "own_theta"] = "same"
    interleaved_rope: bool = False
    rope_freqs: Literal["none", "optional", "required"] = "none"  # a tensor with a divisor for each frequency
    longrope: bool = False
    has_rope: Callable[[Architecture, int], bool] = _always
    # What it multiplies attention scores by, where the config may say otherwise. The export rescales the queries.
    query_scale: Callable[[Architecture], float] | None = None
    # Where its tensors' names differ from the usual ones. Modules that get one name are joined along their outputs.
    names: Mapping[str, str] = field(default_factory=dict)
    keys: Callable[[Architecture], Json] = lambda architecture: {}
    unsupported: Callable[[Architecture], Iterator[str]] = lambda architecture: iter(())


def period(is_marked: list[bool]) -> int | None:
    """Returns n if exactly every nth layer is marked."""
    first = [*is_marked, True].index(True) + 1
    return first if is_marked == [(layer + 1) % first == 0 for layer in range(len(is_marked))] else None


def _slides(architecture: Architecture, layer: int) -> bool:
    return bool(architecture.attentions[layer].sliding_window)


def _gemma_query_scale(layers_of_27b: int, architecture: Architecture) -> float:
    """llama.cpp recognizes the 27B model, whose scale is unusual, by its number of layers."""
    attention = architecture.attentions[0]
    if architecture.num_hidden_layers == layers_of_27b:
        return (architecture.hidden_size // attention.num_heads) ** -0.5
    return attention.head_dim**-0.5


def _gemma2_unsupported(architecture: Architecture) -> Iterator[str]:
    if not architecture.attentions[0].softcap:
        yield "no `attn_logit_softcapping`"
    if not architecture.final_logit_softcapping:
        yield "no `final_logit_softcapping`"


def _gemma4_keys(architecture: Architecture) -> Json:
    attentions, table = architecture.attentions, architecture.per_layer_embeddings
    sliding = next((each for each in attentions if each.sliding_window), attentions[0])
    return {
        "attention.key_length_swa": sliding.head_dim,
        "attention.value_length_swa": sliding.head_dim,
        "rope.dimension_count_swa": sliding.head_dim,
        "attention.shared_kv_layers": sum(each.reuses_kv for each in attentions),
        "embedding_length_per_layer_input": table.size if table else 0,
    }


def _gemma4_unsupported(architecture: Architecture) -> Iterator[str]:
    attentions = architecture.attentions
    if len({(each.sliding_window, each.head_dim) for each in attentions}) > len({a.sliding_window for a in attentions}):
        yield "a `per_layer_config` with several head sizes for one type of layer"
    # Sliding layers reuse the keys of the last layer but one that has any, and the others those of the last.
    own = [bool(each.sliding_window) for each in attentions if not each.reuses_kv]
    reusing = {bool(each.sliding_window) for each in attentions if each.reuses_kv}
    if reusing and own[-2:] != [True, False]:
        yield "`num_kv_shared_layers` that do not follow a sliding layer and then a full one"


def _qwen3_5_period(architecture: Architecture) -> int | None:
    return period([bool(layer.attention) for layer in architecture.layers])


def _qwen3_5_keys(architecture: Architecture) -> Json:
    net, attention = architecture.delta_nets[0], architecture.attentions[0]
    assert attention.rope
    pairs = attention.rope.rotary_dim(attention.head_dim) // 2
    return {
        "full_attention_interval": _qwen3_5_period(architecture),
        # M-RoPE deals the pairs in turn to time, height and width, which are all the same for text.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": net.conv_size,
        "ssm.state_size": net.key_head_dim,
        "ssm.group_count": net.num_key_heads,
        "ssm.time_step_rank": net.num_value_heads,
        "ssm.inner_size": net.num_value_heads * net.value_head_dim,
    }


def _qwen3_5_unsupported(architecture: Architecture) -> Iterator[str]:
    if not (architecture.attentions and architecture.delta_nets and _qwen3_5_period(architecture)):
        yield "`layer_types` without full_attention at a regular interval among linear_attention"
    if any(net.key_head_dim != net.value_head_dim for net in architecture.delta_nets):
        yield "a `linear_value_head_dim` other than its `linear_key_head_dim`"


def _qwen3_moe_unsupported(architecture: Architecture) -> Iterator[str]:
    if architecture.mlps:
        yield "layers without experts (`mlp_only_layers` or `decoder_sparse_step`)"
    if not all(experts.normalize for experts in architecture.expert_blocks):
        yield "`norm_topk_prob: false`"


def _gpt_oss_unsupported(architecture: Architecture) -> Iterator[str]:
    for key, fixed in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
        if (value := getattr(architecture.expert_blocks[0], key)) != fixed:
            yield f"`{key}: {value}`"
    if not architecture.attentions[0].biased_projections:
        yield "`attention_bias: false`"


def _granite_keys(architecture: Architecture) -> Json:
    return {
        "embedding_scale": architecture.embedding_scale,
        "attention.scale": architecture.attentions[0].query_scale,
        "residual_scale": architecture.residual_scale,
        "logit_scale": 1 / architecture.logit_scale,  # a divisor here, and a multiplier in Cohere
    }


_MLP_INPUT_NORM = {"post_attention_layernorm": "post_attention_norm"}

_LLAMA = Target("llama", biases=True, interleaved_rope=True, rope_freqs="optional", longrope=True)
_GEMMA2 = Target(
    "gemma2",
    "gelu",
    head="tied",
    windows="periodic",
    query_scale=lambda architecture: _gemma_query_scale(46, architecture),
    unsupported=_gemma2_unsupported,
)
_GEMMA3 = Target(
    "gemma3",
    "gelu",
    windows="periodic",
    sliding_rope="own_theta",
    query_scale=lambda architecture: _gemma_query_scale(62, architecture),
)
_GEMMA4 = Target(
    "gemma4",
    "gelu",
    windows="listed",
    sliding_rope="own_theta",
    rope_freqs="required",
    names=dict.fromkeys(("mlp.experts.gate_proj", "mlp.experts.up_proj"), "ffn_gate_up_exps"),
    keys=_gemma4_keys,
    unsupported=_gemma4_unsupported,
)
_QWEN3_5 = Target("qwen35", names=_MLP_INPUT_NORM, keys=_qwen3_5_keys, unsupported=_qwen3_5_unsupported)
_GPT_OSS = Target(
    "gpt-oss",
    "clamped_swiglu",
    biases=True,
    head="required",
    windows="periodic",
    names=_MLP_INPUT_NORM,
    unsupported=_gpt_oss_unsupported,
)
_OLMO = Target("olmo2", any_head_dim=False, head="required", windows="periodic", sliding_rope="unscaled")
_COHERE2 = Target(
    "cohere2",
    any_head_dim=False,
    head="tied",
    windows="periodic",
    interleaved_rope=True,
    has_rope=_slides,
    keys=lambda architecture: {"logit_scale": float(architecture.logit_scale)},
)
_PHI3 = Target(
    "phi3",
    any_head_dim=False,
    longrope=True,
    names={**{f"self_attn.{name}_proj": "attn_qkv" for name in "qkv"}, "mlp.gate_proj": "ffn_up"},
)

TARGETS: dict[str, Target] = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "ministral3": replace(_LLAMA, name="mistral3"),
    "qwen2": Target("qwen2", biases=True, any_head_dim=False),
    "qwen3": Target("qwen3"),
    "qwen3_moe": Target("qwen3moe", unsupported=_qwen3_moe_unsupported),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="qwen35moe"),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": _GPT_OSS,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "smollm3": Target("smollm3", interleaved_rope=True, has_rope=lambda architecture, layer: layer % 4 != 3),
    "apertus": Target("apertus", "xielu", head="required", rope_freqs="optional", longrope=True),
    "granite": replace(_LLAMA, name="granite", keys=_granite_keys),
    "phi3": _PHI3,
    "cohere2": _COHERE2,
    "exaone4": Target("exaone4", any_head_dim=False, rope_freqs="optional"),
}

# With windows, llama.cpp crashes unless there are both sliding and full layers. These serve a model with one type.
_WITHOUT_WINDOWS = {
    "gemma3": replace(_GEMMA3, windows="ignored", sliding_rope="same"),
    "olmo2": replace(_OLMO, windows="ignored", sliding_rope="same"),
}


def find_target(architecture: Architecture) -> Target:
    target = TARGETS[architecture.model_type]
    if target.name == "exaone4" and architecture.num_hidden_layers == 64:  # how llama.cpp recognizes the hybrid model
        return replace(target, windows="periodic", has_rope=_slides)
    if not has_one_layer_type(architecture):
        return target
    if target.name == "cohere2" and architecture.num_hidden_layers < 64:  # a deeper Command R has normed queries
        return replace(target, name="command-r", windows="ignored", has_rope=_always)
    return _WITHOUT_WINDOWS.get(target.name, target)


def has_one_layer_type(architecture: Architecture) -> bool:
    return len({each.sliding_window for each in architecture.attentions}) == 1
