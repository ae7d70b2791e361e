"""Small models and gradients that both graft and the oracles run. The oracles' environment imports this too."""

import numpy as np

LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.5, 3.0, 9.0]}
_TIED, _WINDOW = {"tie_word_embeddings": True}, {"sliding_window": 5}
_LOCAL_AND_GLOBAL = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12} | _WINDOW | _TIED
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0} | _LOCAL_AND_GLOBAL | _TIED
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384}
_SHARED_KV = {"num_hidden_layers": 6, "layer_types": _GEMMA4["layer_types"] * 3, "num_kv_shared_layers": 2}
_K_EQ_V = {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN3_5 = {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
_QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN3_5 |= {"rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
_MINISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3, "rope_theta": 10000.0}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}),
    "solar": ("llama", {"num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "rope_interleaved": False, "rope_theta": 100000}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "nemo": ("mistral", {"head_dim": 12, "sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "use_sliding_window": False, "sliding_window": 5}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 100.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "qwen3_yarn": ("qwen3", {"head_dim": 16, "rope_scaling": YARN}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5 | {"num_hidden_layers": 6, "full_attention_interval": 3}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma4": ("gemma4_text", _GEMMA4 | _PER_LAYER | _SHARED_KV | {"use_double_wide_mlp": True}),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _K_EQ_V | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | _K_EQ_V),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen3_moe_mixed": ("qwen3_moe", _QWEN_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "mixtral": ("mixtral", _EXPERTS),
    "gpt_oss": (
        "gpt_oss",
        _EXPERTS | _WINDOW | {"head_dim": 16, "swiglu_limit": 1.0, "rope_scaling": YARN | {"truncate": False}},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": _MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _LOCAL_AND_GLOBAL | {"rope_theta": 500000.0, "rope_scaling": YARN | {"attention_factor": 1.2}}),
    "smollm3": ("smollm3", _TIED | {"no_rope_layer_interval": 2}),
    "apertus": ("apertus", {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}),
    "granite": ("granite", _GRANITE | _TIED),
    "phi3": ("phi3", _WINDOW),
    "phi4_mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "original_max_position_embeddings": 16},
    ),
    "cohere2": ("cohere2", _LOCAL_AND_GLOBAL | _TIED | {"logit_scale": 0.25}),
    "exaone4": ("exaone4", _LOCAL_AND_GLOBAL),
}
_SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 4}
# Each multimodal type, with its decoder's case and its other keys. test_wrappers.py has Gemma 3 and Mistral Small.
WRAPPER_CASES = {
    "qwen3_5": ("qwen3_5", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN_VISION}),
    "gemma4": ("gemma4", {"vision_config": _GEMMA4_VISION}),
    "gemma4_unified": ("gemma4_unified", {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}}),
    "mistral3": ("ministral3", {"vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 8}}),
    "aya_vision": ("cohere2", {"vision_config": _SIGLIP, "alignment_intermediate_size": 16}),
    "cohere2_vision": ("cohere2", {"vision_config": _SIGLIP, "alignment_intermediate_size": 16}),
    "exaone4_5": ("exaone4", {"vision_config": _QWEN_VISION | {"num_key_value_heads": 2}}),
}
# Those with stored logits. Between them, they have each kind of layer and each kind of RoPE.
GOLDEN_CASES = [
    *("llama2", "llama3", "solar", "smollm2", "mistral", "nemo", "qwen2", "qwen3", "gemma2", "gemma3"),
    *("qwen3_5_moe", "gemma4_moe", "gpt_oss", "phi4_mini"),
]
MUON_SHAPES = {"wide": (8, 32), "tall": (24, 8)}


def case_config(name):
    model_type, changes = CASES[name]
    sizes = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    common = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": False}
    token_ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return {"model_type": model_type} | sizes | common | token_ids | changes


def wrapper_case_config(model_type):
    name, others = WRAPPER_CASES[model_type]
    text = case_config(name) | {"pad_token_id": 0}
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"], **others}


def seeded_values(name, shape):
    """Returns normal values that depend only on the name. RandomState's stream is the same in every NumPy."""
    return np.random.RandomState(list(name.encode())).normal(0, 0.3, shape).astype(np.float32)


def seeded_weight(name, shape):
    return seeded_values(name, shape) + np.float32(len(shape) == 1)


TOKENS = np.random.RandomState(0).randint(1, 384, (2, 24))
DOCUMENTS = [TOKENS[0, :9], TOKENS[0, 9:], TOKENS[1]]  # as TOKENS packs them
