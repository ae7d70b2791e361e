"""Small models and gradients that both graft and the oracles run. The oracles' environment imports this too."""

import numpy as np

LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5, "tie_word_embeddings": True}
MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}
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
}
MUON_SHAPES = {"wide": (8, 32), "tall": (24, 8)}


def case_config(name):
    model_type, changes = CASES[name]
    sizes = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    common = {"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": False}
    names = {"model_type": model_type, "architectures": [MODEL_CLASSES[model_type]]}
    return names | sizes | common | {"bos_token_id": 0, "eos_token_id": 0} | changes


def seeded_values(name, shape):
    """Returns normal values that depend only on the name. RandomState's stream is the same in every NumPy."""
    return np.random.RandomState(list(name.encode())).normal(0, 0.3, shape).astype(np.float32)


TOKENS = np.random.RandomState(0).randint(1, 384, (2, 24))
