"""Each per-layer setting follows its layer, in whichever form the config has it, or is refused by name."""

import pytest

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.layers import find_stacks, layer_count_problems
from graft.models.restacking import Layer, Source, with_draft_layers, with_layers

F, S, L = "full_attention", "sliding_attention", "linear_attention"
GEMMA_4 = {"model_type": "gemma4_text", "layer_types": [S, F, S, F], "hidden_size_per_layer_input": 0}


def names(depth, stack="model.layers"):
    return [f"{stack}.{layer}.weight" for layer in range(depth)]


def restacked(settings, order, extra=()):
    source = Source(ModelConfig({"model_type": "new", "num_hidden_layers": 4} | settings), [*names(4), *extra])
    return with_layers(source, "model.layers", [Layer(source, number) for number in order]).values


@pytest.mark.parametrize(
    ("settings", "order", "expected"),
    [
        ({"model_type": "lfm2", "full_attn_idxs": [1, 3]}, [0, 2, 3], {"full_attn_idxs": [2]}),
        ({"model_type": "qwen3_next", "full_attention_interval": 4}, [0, 2, 3], {"layer_types": [L, L, F]}),
        ({"model_type": "llama4_text", "interleave_moe_layer_step": 2}, [1, 2, 3], {"moe_layers": [0, 2]}),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, [1, 0], {"no_rope_layers": [0, 1]}),
        ({"model_type": "bamba", "attn_layer_indices": [2]}, [2, 2, 3], {"attn_layer_indices": [0, 1]}),
        (
            {"model_type": "qwen3_moe", "decoder_sparse_step": 2},
            [1, 2, 3],
            {"decoder_sparse_step": 1, "mlp_only_layers": [1]},
        ),
        (
            {"model_type": "jamba", "attn_layer_period": 4, "attn_layer_offset": 2},
            [1, 2, 3],
            {"attn_layer_period": 4, "attn_layer_offset": 1, "expert_layer_offset": 0},
        ),
        (
            {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-E"},
            [3, 0, 0],
            {"hybrid_override_pattern": "EMM"},
        ),
        (
            {"model_type": "recurrent_gemma", "block_types": ["recurrent", "attention"]},
            [1, 3, 2],
            {"block_types": ["attention", "attention", "recurrent"]},
        ),
        (
            {"model_type": "gpt_neo", "num_layers": 4, "attention_types": [[["global", "local"], 2]]},
            [1, 3, 0],
            {"attention_types": [[["local", "local", "global"], 1]], "num_layers": 3},
        ),
        (
            {"linear_attn_config": {"full_attn_layers": [4], "kda_layers": [1, 2, 3]}},
            [0, 3],
            {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1]}},
        ),
        (GEMMA_4 | {"per_layer_config": {"1": {"head_dim": 8}}}, [1, 3], {"per_layer_config": {"0": {"head_dim": 8}}}),
        (GEMMA_4 | {"num_kv_shared_layers": 2}, [0, 1, 2, 2, 3], {"num_kv_shared_layers": 3}),
        ({"kv_source_layers": [0, 1, 1, 3]}, [1, 2, 3], {"kv_source_layers": [0, 0, 2]}),
        ({"scale_depth": 2.0}, [0], {"scale_depth": 1.0}),
        (
            {"heads": [1, 2, 3, 4], "eos_token_id": [5, 6, 7, 8]},
            [3, 0],
            {"heads": [4, 1], "eos_token_id": [5, 6, 7, 8]},
        ),
        ({"limits": [1, 2, 3, 4, 9], "num_nextn_predict_layers": 1}, [3], {"limits": [4, 9]}),
    ],
)
def test_a_setting_follows_its_layers(settings, order, expected):
    config = restacked(settings, order)
    assert {key: config.get(key) for key in expected} == expected
    assert config["num_hidden_layers"] == len(order)


@pytest.mark.parametrize(
    ("settings", "order", "named"),
    [
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 1}, [1, 0], "first_k_dense_replace"),
        (GEMMA_4 | {"hidden_size_per_layer_input": 4}, [0, 1], "hidden_size_per_layer_input"),
        (GEMMA_4, [0, 1, 2], "layer_types"),  # transformers would make the last layer a full one
        (GEMMA_4 | {"num_kv_shared_layers": 1}, [0, 3], "num_kv_shared_layers"),
        ({"indexer_types": ["full", "shared"] * 2}, [0, 3], "indexer_types"),
        ({"kv_source_layers": [0, 1, 1, 3]}, [0, 2], "kv_source_layers"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, [1, 2], "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "diffllama"}, [1, 2], "lambda_init"),
        ({"memory_layer_ids": [2]}, [1, 2], "memory_layer_ids"),
        ({"global_interval": 2}, [1, 2], "global_interval"),
        ({"num_hidden_layers": 6}, [1, 2], "num_hidden_layers"),
    ],
)
def test_what_cannot_follow_is_refused_by_name_unless_no_layer_moves(settings, order, named):
    with pytest.raises(InputError, match=named):
        restacked(settings, order)
    assert settings.items() <= restacked(settings, range(4)).items()


def test_a_layer_that_its_place_makes_special_keeps_that_place():
    first_norm = ["model.layers.0.pre_ln.weight"]
    assert restacked({}, [0, 2, 2, 3], first_norm)["num_hidden_layers"] == 4
    for order in ([1, 2], [0, 1, 0, 3]):
        with pytest.raises(InputError, match="pre_ln"):
            restacked({}, order, first_norm)


def test_a_wrapper_that_points_at_decoder_layers_is_refused():
    config = {"text_config": {"num_hidden_layers": 4}, "vision_feature_layer": 3, "spatial_target_layers": [2]}
    source = Source(ModelConfig(config), names(4))
    with pytest.raises(InputError, match="spatial_target_layers"):
        with_layers(source, "model.layers", [Layer(source, 0)])


def test_lists_lose_their_entries_for_draft_layers_with_those_layers():
    config = ModelConfig({"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "layer_types": [S, F, S]})
    assert with_draft_layers(config, None).values == config.values | {
        "num_nextn_predict_layers": 0,
        "layer_types": [S, F],
    }


def test_stored_layers_are_compared_with_the_count_that_the_config_states():
    config = ModelConfig({"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    assert [len(list(layer_count_problems(config, names(depth)))) for depth in (1, 2, 3, 4)] == [1, 0, 1, 1]
    assert not list(layer_count_problems(config, [*names(3), "model.layers.2.eh_proj.weight"]))
    xlstm = ModelConfig({"model_type": "xlstm", "num_hidden_layers": 6, "num_blocks": 2})
    assert not list(layer_count_problems(xlstm, names(2, "backbone.blocks")))
    halves = [*names(3, "encoder.layers"), *names(1, "decoder.layers"), "mtp.layers.0.weight"]
    stacks = find_stacks(ModelConfig({"encoder_layers": 3, "decoder_layers": 1}), halves).values()
    assert [(stack.stated, stack.is_decoder) for stack in stacks] == [(3, False), (1, True), (None, False)]
