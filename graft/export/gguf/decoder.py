"""Describes a text decoder in GGUF's keys. What llama.cpp would compute differently is refused."""

from collections.abc import Iterable, Iterator

from graft.core.errors import InputError, Problems
from graft.core.storage import Json
from graft.export.gguf.rope import GgufRope
from graft.export.gguf.targets import TARGETS, Target, find_target, has_one_layer_type, period
from graft.models.architecture import Architecture
from graft.models.config import ModelConfig
from graft.models.families import WRAPPERS, decoder_type, read_architecture
from graft.models.folder import Model

# llama.cpp's limits
MAX_LAYERS = 512
MAX_EXPERTS = 512

UNTIED_HEAD = "an untied lm_head"
_USE_HF = "Export it with --format hf."
_TEXT_ONLY = "The file holds only the text decoder, so it reads no images. The vision tower is left out."


def read_exportable(model: Model) -> Architecture:
    """Returns the architecture of the model's text decoder, if llama.cpp implements all of it."""
    config = model.config
    if not config:
        _ = model.stored  # if this is no model at all, the reader's error says best what it is
    if decoder_type(config) not in TARGETS:
        what = f"is of the type `{config.model_type}`" if config.model_type else "has no config.json with a model_type"
        cause = f"{model.name} {what}, and graft writes GGUF only for {', '.join(TARGETS)}."
        raise InputError(cause, "Export it with --format hf, and try llama.cpp's convert_hf_to_gguf.py on that.")
    if (config.num_hidden_layers or 0) > MAX_LAYERS:
        cause = f"{config.source}: `num_hidden_layers` cannot be over {MAX_LAYERS} in llama.cpp."
        raise InputError(cause, _USE_HF)
    # The tensors, not the name of the class, show that this is a language model.
    architecture = read_architecture(config.without("architectures"), to_run=False)
    refuse(f"{model.name} has", architecture, _unsupported(architecture))
    return architecture


def check_changed(name: str, config: ModelConfig, untie: bool) -> None:
    """Refuses a model that llama.cpp could not run once it has this config, and with `untie` a head of its own."""
    architecture = read_architecture(config.without("architectures"), to_run=False)
    features = list(_unsupported(architecture))
    if untie and find_target(architecture).head == "tied":
        features.append(UNTIED_HEAD)
    refuse(f"After the earlier stages, {name} will have", architecture, features)


def refuse(subject: str, architecture: Architecture, features: Iterable[str]) -> None:
    """Raises an InputError that names these features, if there are any."""
    target = find_target(architecture)
    with Problems() as problems:
        for feature in features:
            problems.add(f"{subject} {feature}, which llama.cpp's `{target.name}` does not implement.", _USE_HF)


def decoder_keys(architecture: Architecture) -> Json:
    """Returns the GGUF keys that say what the decoder computes."""
    target, attentions = find_target(architecture), architecture.attentions
    full = next((each for each in attentions if not each.sliding_window), attentions[0])
    epsilon = "layer_norm_rms_epsilon" if architecture.norm_type == "rms" else "layer_norm_epsilon"
    mlps = architecture.mlps or architecture.expert_blocks
    keys: Json = {
        "vocab_size": architecture.vocab_size,
        "block_count": architecture.num_hidden_layers,
        "context_length": _context_length(architecture),
        "embedding_length": architecture.hidden_size,
        "feed_forward_length": _one_or_each([each.intermediate_size for each in mlps]),
        "attention.head_count": full.num_heads,
        "attention.head_count_kv": _one_or_each([each.num_kv_heads for each in attentions]),
        "attention.key_length": full.head_dim,
        "attention.value_length": full.head_dim,
        f"attention.{epsilon}": architecture.norm_eps,
        **GgufRope(architecture, target).keys(),
        **_window_keys(architecture, target),
        **_expert_keys(architecture),
        **target.keys(architecture),
    }
    caps = {"attn_logit_softcapping": full.softcap, "final_logit_softcapping": architecture.final_logit_softcapping}
    keys |= {key: float(cap) for key, cap in caps.items() if cap}
    return {f"{target.name}.{key}": value for key, value in keys.items()}


def decoder_advice(model: Model, architecture: Architecture) -> list[str]:
    """Returns what a user of the file should know."""
    advice = [_TEXT_ONLY] if model.config.model_type in WRAPPERS else []
    if (context := _context_length(architecture)) < architecture.max_position_embeddings:
        advice.append(f"llama.cpp ignores the sliding window, so the file announces a context of {context:,} tokens.")
    return [*advice, *GgufRope(architecture, find_target(architecture)).advice()]


def _context_length(architecture: Architecture) -> int:
    """Returns how many tokens llama.cpp computes rightly. Where it ignores a sliding window, that is the limit."""
    if find_target(architecture).windows != "ignored":
        return architecture.max_position_embeddings
    windows = (each.sliding_window for each in architecture.attentions if each.sliding_window)
    return min([architecture.max_position_embeddings, *windows])


def _one_or_each(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _window_period(architecture: Architecture) -> int | None:
    return period([not each.sliding_window for each in architecture.attentions])


def _window_keys(architecture: Architecture, target: Target) -> Json:
    windows = [each.sliding_window for each in architecture.attentions]
    if target.windows == "ignored":
        return {}
    pattern = _window_period(architecture) if target.windows == "periodic" else list(map(bool, windows))
    return {"attention.sliding_window": next(filter(None, windows)), "attention.sliding_window_pattern": pattern}


def _expert_keys(architecture: Architecture) -> Json:
    if not architecture.expert_blocks:
        return {}
    experts = architecture.expert_blocks[0]
    keys = {
        "expert_count": experts.num_experts,
        "expert_used_count": experts.top_k,
        "expert_feed_forward_length": experts.intermediate_size,
    }
    if experts.shared_size:
        keys["expert_shared_feed_forward_length"] = experts.shared_size
    return keys


def _unsupported(architecture: Architecture) -> Iterator[str]:
    target = find_target(architecture)
    attentions, mlps, experts = architecture.attentions, architecture.mlps, architecture.expert_blocks
    activations = {each.activation for each in mlps} | {each.activation for each in experts}
    for activation in activations - {target.activation}:
        yield f"a `hidden_act` of {activation}"
    if not 0 <= architecture.norm_eps < 1:
        yield f"`rms_norm_eps: {architecture.norm_eps}`"
    scales = [architecture.embedding_scale, architecture.residual_scale, architecture.logit_scale]
    if 0 in [*scales, *(each.query_scale for each in attentions)]:
        yield "a multiplier of 0"  # llama.cpp takes that as none
    if not target.any_head_dim and attentions[0].head_dim * attentions[0].num_heads != architecture.hidden_size:
        yield "a head_dim of its own"
    if not target.biases and any(each.biased_projections for each in attentions):
        yield "attention biases"
    if not target.biases and any(each.bias for each in mlps):
        yield "MLP biases"
    if target.windows == "periodic" and not _window_period(architecture):
        yield "`layer_types` without full_attention at a regular interval"
    if target.windows != "ignored" and has_one_layer_type(architecture):
        yield "`layer_types` of only one type"
    if any(each.num_experts > MAX_EXPERTS for each in experts):
        yield f"more than {MAX_EXPERTS} experts"
    yield from GgufRope(architecture, target).unsupported()
    yield from target.unsupported(architecture)
