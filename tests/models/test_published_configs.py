"""Configs with the sizes, the spellings and the stray keys of published models. Tiny models have none of those."""

import pytest

from graft.export.gguf.decoder import check_changed, decoder_keys
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.params import parameter_count
from tests.support.large_models import LARGE, sized_config

SLIDING, FULL = ["sliding_attention"], ["full_attention"]
TIED = {"tie_word_embeddings": True}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}

QWEN3_5 = {"head_dim": 256, "attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}
QWEN3_5 |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "max_position_embeddings": 262144}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
QWEN3_5["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
QWEN3_5_MOE = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 512, "router_aux_loss_coef": 0.001}

GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0, **TIED}
GEMMA4["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4_E2B = {"layer_types": (SLIDING * 4 + FULL) * 7, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA4_E2B |= dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size", "num_global_key_value_heads"])
GEMMA4_26B = {"layer_types": (SLIDING * 5 + FULL) * 5, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_26B |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}

GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "experts_per_token": 4, "initial_context_length": 4096}
GPT_OSS["rope_scaling"] = YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
MINISTRAL3 = {"head_dim": 128, "sliding_window": None, "max_position_embeddings": 262144}
MINISTRAL3["rope_parameters"] = YARN | {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
MINISTRAL3["rope_parameters"] |= {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
OLMO3 = {"layer_types": (SLIDING * 3 + FULL) * 8, "rope_theta": 500000, "max_position_embeddings": 65536}
OLMO3["rope_scaling"] = YARN | {"factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.20794415}
SMOLLM3 = {"no_rope_layers": [1, 1, 1, 0] * 9, "max_window_layers": 28, "pretraining_tp": 2, **TIED}
APERTUS = {"hidden_act": "xielu", "post_norm": False, "qk_norm": True, "mlp_bias": False, "rope_theta": 12_000_000}
APERTUS["rope_scaling"] = LLAMA3 | {"type": "llama3", "factor": 8.0}
GRANITE = {"attention_multiplier": 0.0078125, "embedding_multiplier": 12.0, "logits_scaling": 16.0}
GRANITE |= {"residual_multiplier": 0.22, "attention_dropout": 0.1, **TIED}
PHI4_MINI = {"partial_rotary_factor": 0.75, "sliding_window": 262144, "lm_head_bias": False, "resid_pdrop": 0.0, **TIED}
PHI4_MINI |= {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
PHI4_MINI["rope_scaling"] = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
COMMAND_R7B = {"head_dim": 128, "logit_scale": 0.25, "sliding_window_pattern": 4, "rotary_pct": 1.0}
COMMAND_R7B |= {"order_of_interleaved_layers": "local_attn_first", "position_embedding_type": "rope_gptj"}
EXAONE4 = {"head_dim": 128, "layer_types": (SLIDING * 3 + FULL) * 16, "sliding_window_pattern": "LLLG"}
EXAONE4 |= {"max_position_embeddings": 131072, "rope_scaling": LLAMA3 | {"factor": 16.0}}


def wrapped(model_type, *sizes, **others):
    text = sized_config(*sizes, **others)
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": "tie_word_embeddings" in text}


# Each with its decoder's parameters, in billions.
PUBLISHED = {
    "qwen3.5-35b": (
        wrapped("qwen3_5_moe", "qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, **QWEN3_5, **QWEN3_5_MOE),
        34.7,
    ),
    "qwen3.5-4b": (wrapped("qwen3_5", "qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, **QWEN3_5, **TIED), 4.2),
    "qwen3-30b": (LARGE["qwen3-30b-a3b"], 30.5),
    "gemma3-12b": (LARGE["gemma3-12b"], 11.8),
    "gemma4-e2b": (wrapped("gemma4", "gemma4_text", 262144, 1536, 6144, 35, 8, 1, **GEMMA4, **GEMMA4_E2B), 4.6),
    "gemma4-26b": (wrapped("gemma4", "gemma4_text", 262144, 2816, 2112, 30, 16, 8, **GEMMA4, **GEMMA4_26B), 25.2),
    "gpt-oss-20b": (sized_config("gpt_oss", 201088, 2880, 2880, 24, 64, 8, **GPT_OSS), 20.9),
    "mixtral-8x7b": (sized_config("mixtral", 32000, 4096, 14336, 32, 32, 8, router_aux_loss_coef=0.02), 46.7),
    "ministral3-8b": (wrapped("mistral3", "ministral3", 131072, 4096, 14336, 34, 32, 8, **MINISTRAL3), 8.5),
    "olmo3-7b": (sized_config("olmo3", 100278, 4096, 11008, 32, 32, 32, **OLMO3), 7.3),
    "smollm3-3b": (sized_config("smollm3", 128256, 2048, 11008, 36, 16, 4, **SMOLLM3), 3.1),
    "apertus-8b": (sized_config("apertus", 131072, 4096, 21504, 32, 32, 8, **APERTUS), 8.1),
    "granite-8b": (sized_config("granite", 49155, 4096, 12800, 40, 32, 8, **GRANITE), 8.2),
    "phi4-mini": (sized_config("phi3", 200064, 3072, 8192, 32, 24, 8, **PHI4_MINI), 3.8),
    "command-r7b": (sized_config("cohere2", 256000, 4096, 14336, 32, 32, 8, **COMMAND_R7B), 8.0),
    "exaone4-32b": (sized_config("exaone4", 102400, 5120, 27392, 64, 40, 8, **EXAONE4), 32.0),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_can_be_run_and_exported_and_has_its_known_size(name):
    values, billions = PUBLISHED[name]
    architecture = read_architecture(config := ModelConfig(values))
    assert round(parameter_count(architecture) / 1e9, 1) == billions
    check_changed(name, config, untie=False)
    assert None not in decoder_keys(architecture).values()
