"""Shrinks the default config of any model type: by the names that types share, and then by a few lines for the type."""

import itertools

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCAB_SIZE = 389  # a prime, so that it equals no other dimension
DEPTH = 6  # of the decoder; every other stack has two layers
FIRST_MEDIA_TOKEN = 384

_NAMES_BY_SIZE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    DEPTH: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers",
    64: """max_position_embeddings original_max_position_embeddings n_positions n_ctx max_seq_len context_length
        max_target_positions num_position_embeddings position_embedding_size""",
    48: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff mlp_dim
        feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_size input_embedding_size output_embedding_size out_hidden_size
        text_hidden_size projector_hidden_size projection_hidden_dim projector_input_dim projector_output_dim
        vision_output_dim output_proj_dims mm_embed_dim audio_embed_dim output_channels image_size adapter_in_dim
        adapter_out_dim adapter_input_size hidden_size_global""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank o_lora_rank
        index_head_dim indexer_head_dim router_hidden_size mm_posemb_size prompt_mid_dim shape_vocab_size
        shape_embed_dim pronunciation_vocab_size pronunciation_embed_dim ngram_vocab_size_base rel_extent
        downsample_hidden_size encoder_hash_byte_group_vocab base_channels codebook_size""",
    8: """head_dim global_head_dim swa_head_dim dim_head kv_channels attention_head_size qk_nope_head_dim
        qk_rope_head_dim v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state state_size
        ssm_state_size chunk_size mamba_chunk_size hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank
        loop_gate_rank gated_norm_rank patch_size index_topk indexer_budget block_multiple_of""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention
        mm_tokens_per_image""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token
        moe_topk moe_k encoder_layers num_encoder_layers depth num_blocks num_global_layers index_n_heads
        index_num_heads indexer_n_heads first_k_dense_replace num_dense_layers zero_expert_num o_groups
        split_ngram_parts heads_per_ngram max_window_layers""",
    1: "n_group topk_group num_expert_group n_groups",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_SIZED_WHEN_NONE = (
    *("head_dim", "num_key_value_heads", "sliding_window"),
    *("moe_intermediate_size", "num_experts_per_tok", "n_routed_experts", "first_k_dense_replace"),
)
_TEXT_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 0}

_MLA = {"num_key_value_heads": 4, "head_dim": None}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_SLIDING = {"use_sliding_window": True}
_ALTERNATING = ["sliding_attention", "full_attention"] * 3

# What the names above cannot tell. None leaves a setting at its default.
OWN_SETTINGS = {
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1, 4]},
    "blt": {"patch_in_forward": False},
    "cohere_compass_text": {"layer_types": _ALTERNATING, "rope_parameters": dict.fromkeys(_ALTERNATING, _MROPE)},
    "dbrx": {"attn_config": {"rope_theta": 100, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 48}},
    "deepseek_v4": {"head_dim": 16, "num_key_value_heads": 1, "qk_rope_head_dim": None},
    "dory": {"n_input_layers": 2, "n_output_layers": 2, "initializer_range": 0.5, "layer_types": _ALTERNATING},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
    | {"swa_q_lora_rank": 8, "swa_kv_lora_rank": 8, "swa_qk_nope_head_dim": 8, "swa_v_head_dim": 8},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense", "sparse"]},
    "emu3": {"vocabulary_map": {"<image>": FIRST_MEDIA_TOKEN, "<|extra_200|>": FIRST_MEDIA_TOKEN + 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1]},
    "ernie4_5_moe": {"moe_layer_start_index": 2},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 64},
    "gemma3n_text": {"layer_types": _ALTERNATING, "num_kv_shared_layers": 2, "intermediate_size": [48, 40] * 3},
    "gemma4_text": {"layer_types": _ALTERNATING, "global_head_dim": 16},
    "gemma4_unified_text": {"layer_types": _ALTERNATING, "global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": _MAMBA_2 | {"layer_types": ["mamba", "attention"] * 3},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {"head_dim": 16, "index_pool_size": 32},
    "lfm2": {"full_attn_idxs": [1, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"num_hidden_layers": DEPTH, "cross_attention_layers": [3]},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp", "mamba"]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8},
    "phi4_multimodal": {"eos_token_id": [0, 2]},
    "qwen2": _SLIDING,
    "qwen2_moe": _SLIDING | {"mlp_only_layers": [1]},
    "qwen3": _SLIDING,
    "qwen3_moe": {"decoder_sparse_step": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2, "ple_layer_ids": [2]},
    "reformer": {"attn_layers": ["local"] * DEPTH, "axial_pos_embds": False, "local_attn_chunk_length": 4},
    "whisper": {"begin_suppress_tokens": [5]},
    "xlstm": {"num_blocks": DEPTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "attention_head_dim": 16, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_tiny_settings(config_class(), is_decoder=True))


def _tiny_settings(default, is_decoder):
    values = default.to_dict()
    settings = {
        name: SIZES[name]
        for name, value in values.items()
        if name in SIZES and (type(value) is int or (value is None and name in _SIZED_WHEN_NONE))
    }
    if not is_decoder:
        settings = {name: 2 if size == DEPTH else size for name, size in settings.items()}
    if "kv_lora_rank" in values:
        settings |= _MLA
    if values.get("is_decoder") is False:
        settings["is_decoder"] = True
    settings |= _token_ids(values)
    for name, section in vars(default).items():
        if isinstance(section, PreTrainedConfig):
            settings[name] = _tiny_settings(section, is_decoder=name in ("text_config", "decoder"))
            settings[name]["model_type"] = section.model_type
    settings |= _rope(values)
    settings |= OWN_SETTINGS.get(default.model_type, {})
    settings = {name: value for name, value in settings.items() if value is not None}
    return _mixed_layers(default, values, settings) | settings if is_decoder else settings


def _token_ids(values):
    media_tokens = itertools.cycle(range(FIRST_MEDIA_TOKEN, VOCAB_SIZE))
    return {
        name: _TEXT_TOKENS[name] if name in _TEXT_TOKENS else next(media_tokens)
        for name, value in values.items()
        if name.endswith(("_token_id", "_token_index")) and (value is not None or name in _TEXT_TOKENS)
    }


def _rope(values):
    """Moves the base off its default, so that a loader which misses the setting gives other logits."""

    def moved(rope):
        changed = {name: moved(value) if isinstance(value, dict) else value for name, value in rope.items()}
        if changed.get("rope_theta"):
            changed["rope_theta"] = changed["rope_theta"] ** 0.5
        if "mrope_section" in changed:
            changed["mrope_section"] = _MROPE["mrope_section"]
        return changed

    return moved({name: values[name] for name in ("rope_parameters", "rope_theta") if values.get(name)})


def _mixed_layers(default, values, settings):
    """Per-layer lists that hold every kind of layer that the default has, where a short model would lack some."""
    depth = values.get("num_hidden_layers")
    lists = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth}
    kinds = {name: list(dict.fromkeys(value)) for name, value in lists.items() if "type" in name}
    cycled = {name: list(itertools.islice(itertools.cycle(each), DEPTH)) for name, each in kinds.items()}
    try:
        derived = type(default)(**settings).to_dict()
    except Exception:
        return cycled
    return {
        name: value
        for name, value in cycled.items()
        if len(derived.get(name) or ()) != DEPTH or set(derived[name]) != set(value)
    }
