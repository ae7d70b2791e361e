"""Each config key is implemented, harmless or refused by name, and each tensor is accounted for."""

import re
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from graft.commands import train
from graft.core.errors import InputError
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.decoder import open_decoder
from graft.models.families import FAMILIES, HARMLESS_KEYS, UNDECLARED_KEYS, WRAPPERS, check_trainable, read_architecture
from graft.models.families.family import COMMON_KEYS
from graft.models.lookup import open_model
from graft.models.params import Axis, Role, active_parameter_count, param_table, parameter_count
from graft.models.stacks import Pattern, Stack, layer_patterns
from graft.models.transformers_api import import_transformers, resolve_config
from graft.models.tying import is_falsely_tied, is_tied
from tests.support.families import tiny_family
from tests.support.multimodal import LAYOUTS, WRAPPER_TYPES, tiny_wrapper, vision_tensors, wrapper_config
from tests.support.tiny import load_tensors, tiny_config, tiny_model, tiny_tensors
from tests.support.training import train_settings

# The config of Gemma 3 12B states little else.
GEMMA3_12B = {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_hidden_layers": 48}
GEMMA3_12B |= {"num_key_value_heads": 8, "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}


def read(model_type="llama", **changes):
    config = tiny_config(model_type=model_type, architectures=None) | changes
    return read_architecture(ModelConfig(config, "some/config.json"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "`gpt2` is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}}, "each hold 4 numbers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "`num_experts_per_tok` is 9, of 8 experts"),
        ({"model_type": "apertus", "hidden_act": "silu"}, "hidden_act"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 3}, "linear_num_key_heads"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rope_type: dynamic"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": -1.0}, "rope_theta"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**12}, "over the limit"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=f"some/config.json: .*{named}"):
        read(**changes)


@pytest.mark.parametrize(
    "stray",
    [
        {"unsloth_version": "2026.1", "is_llama_config": True, "_name_or_path": "somewhere"},
        {"rope_interleaved": True, "sliding_window": 4, "use_bidirectional_attention": True, "logits_scaling": 8.0},
        {"pretraining_tp": 2, "use_cache": False, "initializer_range": 0.5, "pad_token_id": 3, "is_causal": True},
    ],
)
def test_keys_that_transformers_llama_ignores_are_harmless(stray):
    assert read(**stray) == read()


@pytest.mark.parametrize(
    ("name", "key"), [("granite", "attention_dropout"), ("phi3", "resid_pdrop"), ("mixtral", "router_jitter_noise")]
)
def test_dropout_and_jitter_stop_only_training(tmp_path, name, key):
    plain, noisy = tiny_family(tmp_path / "plain", name), tiny_family(tmp_path / "noisy", name, **{key: 0.1})
    assert open_decoder(open_model(noisy)).architecture == open_decoder(open_model(plain)).architecture
    with pytest.raises(InputError, match=f"`{key}: 0.1` is not implemented for training"):
        train.check(train.TrainConfig(**train_settings(noisy)))
    train.check(train.TrainConfig(**train_settings(tiny_family(tmp_path / "stray", "llama3", resid_pdrop=0.1))))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_family_trains_with_attention_dropout(model_type):
    with pytest.raises(InputError, match="attention_dropout"):
        check_trainable(ModelConfig({"model_type": model_type, "attention_dropout": 0.1}))


def test_a_key_that_transformers_adds_is_refused_unless_it_has_its_default(monkeypatch):
    llama = FAMILIES["llama"]
    monkeypatch.setitem(FAMILIES, "llama", replace(llama, keys=llama.keys - {"mlp_bias"}))
    assert read(mlp_bias=False) == read()
    with pytest.raises(InputError, match="`mlp_bias: True` is not implemented"):
        read(mlp_bias=True)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_that_transformers_model_code_reads_is_accounted_for(model_type):
    """Fails when a new transformers acts on a key that its config class does not declare."""
    package, name = Path(import_transformers().__file__).parent, model_type.removesuffix("_text")
    files = [f"models/{name}/modeling_{name}.py", "masking_utils.py", "modeling_rope_utils.py", "cache_utils.py"]
    code = "".join((package / file).read_text(encoding="utf-8") for file in files)
    used = set(re.findall(r'config(?:\.|, ")([a-z]\w+)', code))
    resolved = resolve_config(ModelConfig({"model_type": model_type}))
    known = {field.name for field in fields(resolved)} | COMMON_KEYS | HARMLESS_KEYS | UNDECLARED_KEYS.keys()
    known |= {key for wrapper in WRAPPERS.values() for key in wrapper.keys} | {"text_config", "json"}
    known |= {"sliding_window", "layer_types", "number_of_conv_states"}  # read only for the layers that a model has
    classes = vars(sys.modules[type(resolved).__module__])
    for tower in (classes[name] for name in classes if name.endswith(("VisionConfig", "AudioConfig"))):
        known |= {*dir(tower), *(field.name for field in fields(tower))}  # the same file has the towers' code
    assert len(used) > 15
    assert not {key for key in used - known if not is_token_id_key(key) and not hasattr(type(resolved), key)}


def test_mistral_with_layer_types_slides_only_in_those_layers():
    layers = read("mistral", sliding_window=5, layer_types=["full_attention", "sliding_attention"]).attentions
    assert [layer.sliding_window for layer in layers] == [None, 5]


def test_gemma3_12b_is_read_from_its_sparse_config():
    architecture = read_architecture(ModelConfig({"model_type": "gemma3", "text_config": GEMMA3_12B}))
    assert (architecture.vocab_size, architecture.attentions[0].head_dim, architecture.tie_word_embeddings) == (
        262208,
        256,
        True,
    )
    assert [layer.sliding_window for layer in architecture.attentions[:6]] == [1024] * 5 + [None]
    assert [(layer.rope.rope_theta, layer.rope.factor) for layer in architecture.attentions[4:6]] == [
        (1e4, None),
        (1e6, 8),
    ]
    assert round(parameter_count(architecture) / 1e9, 1) == 11.8


def test_a_wrapper_around_an_unsupported_decoder_names_the_decoder():
    config = wrapper_config("mistral3")
    config["text_config"]["model_type"] = "mamba"
    with pytest.raises(InputError, match="`mamba` is not supported"):
        read_architecture(ModelConfig(config))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_parameter_has_an_axis_for_each_dimension(model_type):
    table = param_table(read(model_type, attention_bias=True, num_hidden_layers=4))
    for param in table.values():
        assert len(param.axes) == len(param.shape)
        assert (param.axes[0] is Axis.LAYER) == bool(param.layers)
        assert (Axis.VOCAB in param.axes) == (param.role in (Role.EMBEDDING, Role.HEAD))
    outputs = {param.axes for param in table.values() if param.local_name == "self_attn.o_proj.weight"}
    assert outputs == {(Axis.LAYER, Axis.HIDDEN, Axis.HEADS)}


def test_active_parameters_are_those_of_the_picked_experts():
    sizes = {"num_hidden_layers": 48, "head_dim": 128}  # with transformers' defaults, those of Qwen3-30B-A3B
    architecture = read_architecture(ModelConfig({"model_type": "qwen3_moe", **sizes}))
    counts = parameter_count(architecture), active_parameter_count(architecture)
    assert [round(count / 1e9, 2) for count in counts] == [30.53, 3.35]


@pytest.mark.parametrize(
    ("model_type", "settings", "patterns"),
    [
        ("gemma3_text", {"num_hidden_layers": 7}, [(1, [range(7)])]),
        ("qwen3_5_text", {"num_hidden_layers": 9}, [(2, [[0, 1, 2, 4, 5, 6], [3, 7]]), (1, [[8]])]),
        ("qwen3_moe", {"num_hidden_layers": 4, "mlp_only_layers": [0]}, [(1, [[0]]), (1, [[1, 2, 3]])]),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 8,
                "layer_types": ["sliding_attention", "full_attention"] * 4,
                "num_kv_shared_layers": 4,
            },
            [(2, [[0, 2], [1, 3]]), (2, [[4, 6], [5, 7]])],
        ),
    ],
)
def test_the_stacks_that_checkpoints_are_stored_by_do_not_change(model_type, settings, patterns):
    found = layer_patterns(read(model_type, **settings))
    assert found == tuple(
        Pattern(tuple(Stack(tuple(each)) for each in stacks), repeats) for repeats, stacks in patterns
    )
    assert [Stack((first,)).prefix for first in (0, 3)] == ["layers.", "layers_from_3."]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_wrappers_tensors_are_the_decoders_or_carried(tmp_path, capsys, model_type, layout):
    decoder = open_decoder(open_model(tiny_wrapper(tmp_path, model_type, layout=layout)))
    stored = load_tensors(tmp_path)
    assert set(decoder.carried_tensors) == vision_tensors(stored).keys()
    assert decoder.tensors.keys() == stored.keys() - vision_tensors(stored).keys()
    assert decoder.architecture.tie_word_embeddings == (model_type == "gemma3")
    assert not is_falsely_tied(decoder.model.config, decoder.model.weights)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("model_type", "ties_by_default"), [("llama", False), ("gemma", True)])
def test_a_silent_config_ties_as_its_type_does(tmp_path, model_type, ties_by_default):
    config = ModelConfig({"model_type": model_type})
    tensors = tiny_tensors(tiny_config())
    with_own_head = open_model(tiny_model(tmp_path / "own", tensors=tensors)).weights
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    with_equal_head = open_model(tiny_model(tmp_path / "equal", tensors=tensors)).weights
    assert is_tied(config, with_equal_head) == ties_by_default
    assert not is_tied(config, with_own_head)
    assert is_falsely_tied(config, with_own_head) == ties_by_default
