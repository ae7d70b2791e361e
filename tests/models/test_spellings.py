"""Settings that have two spellings are written in both, and refused if the two disagree."""

from math import inf

import pytest

from graft.core.errors import InputError
from graft.models.config import ModelConfig
from graft.models.families import read_architecture
from graft.models.transformers_api import resolve_config

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SCALED = LINEAR | {"rope_theta": 1e4}
TWO_ROPES = {"full_attention": SCALED, "sliding_attention": PLAIN | {"rope_theta": 100.0}}
MROPE = {"rope_type": "default", "mrope_section": [16, 24, 24]}
FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}])
def test_a_config_is_written_for_transformers_4_and_5(scaling):
    rope = {"rope_theta": 1e6, **scaling}
    assert ModelConfig({"rope_parameters": rope, "dtype": "float32"}).with_dtype("BF16").to_json() == {
        "rope_parameters": rope,
        "rope_theta": 1e6,
        "rope_scaling": scaling if "factor" in scaling else None,
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
    }


def test_gemmas_two_ropes_and_a_scaling_added_by_hand_reach_transformers_4():
    linear = {"rope_type": "linear", "factor": 8.0}
    ropes = {"full_attention": linear | {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 100.0}}
    gemma = {"model_type": "gemma3_text", "rope_parameters": ropes}
    older = {"rope_theta": 1e6, "rope_scaling": linear, "rope_local_base_freq": 100.0}
    assert ModelConfig({"text_config": gemma}).to_json() == {"text_config": gemma | older}
    by_hand = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": linear}
    assert ModelConfig(by_hand).to_json() == by_hand | {"rope_theta": 1e6}


@pytest.mark.parametrize(
    ("model_type", "rope", "older"),
    [
        ("phi", PLAIN | {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.25, "rope_scaling": None}),
        ("gpt_neox", PLAIN | {"partial_rotary_factor": 0.5}, {"rotary_emb_base": 1e4, "rotary_pct": 0.5}),
        ("qwen2_5_vl_text", MROPE | {"rope_theta": 5e5}, {"rope_theta": 5e5, "rope_scaling": MROPE}),
        ("gemma3n_text", TWO_ROPES, {"rope_theta": 1e4, "rope_local_base_freq": 100.0, "rope_scaling": LINEAR}),
        (
            "phi3",
            FACTORS | {"rope_type": "longrope", "rope_theta": 5e5, "original_max_position_embeddings": 4096},
            {"rope_scaling": FACTORS | {"type": "longrope"}, "original_max_position_embeddings": 4096},
        ),
    ],
)
def test_each_model_type_gets_its_own_older_keys(model_type, rope, older):
    config = ModelConfig({"model_type": model_type, "rope_parameters": rope})
    written = config.to_json()
    assert older.items() <= written.items()
    assert ModelConfig(written).to_json() == written
    assert rope.items() <= resolve_config(config).rope_parameters.items()


@pytest.mark.parametrize(
    ("values", "older"),
    [
        ({"model_type": "qwen3_moe", "num_local_experts": 4}, {"num_experts": 4}),
        ({"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]}, {"time_step_limit": [0, inf]}),
        (
            {
                "model_type": "granitemoehybrid",
                "num_hidden_layers": 2,
                "layer_types": ["linear_attention", "full_attention"],
            },
            {"layer_types": ["mamba", "attention"]},
        ),
    ],
)
def test_what_only_transformers_5_reads_is_spelled_for_both(values, older):
    assert ModelConfig(values).to_json() == values | older
    assert resolve_config(ModelConfig(values))


def test_two_counts_of_experts_are_refused():
    with pytest.raises(InputError, match="`num_experts` is 8"):
        ModelConfig({"model_type": "qwen3_moe", "num_experts": 8, "num_local_experts": 4}).check_spellings()


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"rope_parameters": PLAIN, "rope_theta": 5e6}, "rope_theta"),
        ({"rope_parameters": SCALED, "rope_scaling": None}, "rope_scaling"),
        ({"rope_parameters": SCALED, "rope_scaling": LINEAR | {"factor": 4.0}}, "rope_scaling"),
        (
            {"model_type": "gemma3_text", "rope_parameters": TWO_ROPES, "rope_local_base_freq": 5},
            "rope_local_base_freq",
        ),
        ({"text_config": {"rope_parameters": PLAIN, "rope_theta": 5e6}}, "text_config.rope_theta"),
        ({"max_position_embeddings": 64, "text_config": {"max_position_embeddings": 32}}, "max_position_embeddings"),
    ],
)
def test_spellings_that_disagree_are_refused_and_a_started_run_goes_on(values, key):
    with pytest.raises(InputError, match=f"`{key}` is .* one setting"):
        ModelConfig(values).to_json()
    assert ModelConfig(values).settled().to_json()


@pytest.mark.parametrize(
    "values",
    [
        {"rope_parameters": SCALED, "rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": MROPE | {"rope_theta": 1e4}, "rope_scaling": None},
        {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "text_config": {"rope_scaling": MROPE}},
    ],
)
def test_one_value_in_two_spellings_is_accepted(values):
    assert ModelConfig(values).settled().values == values
    ModelConfig(values).check_spellings()


def test_a_started_run_keeps_the_values_that_it_used():
    values = {"rope_parameters": SCALED, "rope_theta": 5e6, "rope_scaling": LINEAR | {"factor": 4.0}}
    rope = read_architecture(ModelConfig({"model_type": "llama", **values}).settled()).attentions[0].rope
    assert (rope.rope_theta, rope.factor) == (1e4, 4.0)


def test_a_wrappers_tie_is_written_where_each_version_reads_it():
    config = ModelConfig({"model_type": "qwen3_vl", "tie_word_embeddings": True, "text_config": {"vocab_size": 8}})
    assert config.to_json()["text_config"]["tie_word_embeddings"] is True
    assert config.values["text_config"] == {"vocab_size": 8}
