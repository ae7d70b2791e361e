"""The config of a mixture of experts that computes what a dense model does, but for its MLPs."""

from dataclasses import replace

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.architecture import Architecture, Experts
from graft.models.config import ModelConfig
from graft.models.families import FAMILIES, read_architecture
from graft.models.transformers_api import resolve_config

MOE_TYPES = {"llama": "mixtral", "mistral": "mixtral", "qwen3": "qwen3_moe"}
# What only the dense type reads, or describes only the dense model's files.
_DENSE_KEYS = ("mlp_bias", "pretraining_tp", "layer_types", "max_window_layers", "auto_map", "transformers_version")


def moe_type(config: ModelConfig, model: str) -> str:
    """Returns the type of mixture that a dense model becomes."""
    if config.model_type not in MOE_TYPES:
        cause = f"{model} has the model type `{config.model_type}`, for which graft knows no mixture of experts."
        raise InputError(cause, "Use llama or mistral models, which give Mixtral, or qwen3, which gives Qwen3-MoE.")
    return MOE_TYPES[config.model_type]


def upcycled_config(
    config: ModelConfig, dense: Architecture, num_experts: int, top_k: int, model: str
) -> tuple[ModelConfig, Architecture]:
    """Returns the mixture's config and architecture. With equal experts, it gives the dense model's logits."""
    model_type, window = moe_type(config, model), dense.attentions[0].sliding_window
    values: Json = {"model_type": model_type, "architectures": [FAMILIES[model_type].model_class]}
    values |= {"num_experts_per_tok": top_k, "sliding_window": window}
    if model_type == "mixtral":
        values["num_local_experts"] = num_experts
    else:
        values |= {"num_experts": num_experts, "moe_intermediate_size": dense.mlps[0].intermediate_size}
        values |= {"norm_topk_prob": True, "use_sliding_window": window is not None}
        values |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    # The two types have different defaults, so each of the dense model's is stated.
    resolved = ModelConfig(resolve_config(config).to_diff_dict(), config.source).without(*_DENSE_KEYS).without_paths()
    mixture = replace(resolved, values=resolved.values | values).with_tied(dense.tie_word_embeddings)
    architecture = read_architecture(mixture)
    if lacking := _what_is_lost(dense, architecture):
        cause = f"{model} has {lacking}, which the type `{model_type}` cannot express."
        raise InputError(cause, "Use another base model.")
    return mixture, architecture


def _what_is_lost(dense: Architecture, mixture: Architecture) -> str | None:
    for ours, theirs in zip(dense.layers, mixture.layers, strict=True):
        assert ours.attention and theirs.attention and ours.mlp and theirs.experts
        if ours.mlp.bias or ours.attention.biased_projections != theirs.attention.biased_projections:
            return "biases in its projections"
        if ours.attention.sliding_window != theirs.attention.sliding_window:
            return "a sliding window in only some layers"
        experts = Experts(
            theirs.experts.num_experts, theirs.experts.top_k, ours.mlp.intermediate_size, ours.mlp.activation
        )
        if replace(ours, mlp=None, experts=experts) != theirs:
            return "a kind of layer"
    rest = replace(mixture, model_type=dense.model_type, layers=dense.layers, router_aux_loss_coef=0)
    return None if rest == dense else "a setting"
