"""ModelConfig answers as transformers does, without importing it."""

import pytest

from graft.models.config import DEFAULTS_FILE, ModelConfig
from graft.models.defaults import defaults_text
from graft.models.transformers_api import resolve_config
from tests.support.multimodal import wrapper_config

TYPES = ["llama", "mistral", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "qwen3_moe", "phi3", "cohere2"]


def test_the_table_of_defaults_is_that_of_the_installed_transformers():
    is_current = DEFAULTS_FILE.read_text(encoding="utf-8") == defaults_text()
    assert is_current, "Run `python -m graft.models.defaults`."


@pytest.mark.parametrize(
    "values",
    [
        *({"model_type": model_type} for model_type in TYPES),
        {"model_type": "gpt2", "n_layer": 3, "n_embd": 24, "tie_word_embeddings": False},
        {"model_type": "gemma3", "text_config": {"hidden_size": 3840, "num_hidden_layers": 48}},
        wrapper_config("mistral3"),
        {"model_type": "llava", "tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}},
    ],
)
def test_silent_keys_have_transformers_defaults(values):
    config = ModelConfig(values)
    resolved = resolve_config(config)
    text = resolved.get_text_config()
    assert config.text.model_type == text.model_type
    assert (config.vocab_size, config.hidden_size) == (text.vocab_size, text.hidden_size)
    assert config.num_hidden_layers == text.num_hidden_layers
    assert config.tie_word_embeddings == text.tie_word_embeddings


@pytest.mark.parametrize(("own", "decoders", "tied"), [(None, False, False), (None, True, True), (True, False, True)])
def test_a_stated_tie_wins_over_a_wrappers_default(own, decoders, tied):
    values = wrapper_config("mistral3", tie_word_embeddings=decoders) | {"tie_word_embeddings": own}
    assert ModelConfig(values).tie_word_embeddings is tied


def test_a_wrappers_null_does_not_hide_its_decoders_id():
    config = ModelConfig({"eos_token_id": None, "bos_token_id": 1, "text_config": {"eos_token_id": [0, 2]}})
    assert (config.stated_values["bos_token_id"], config.stated_values["eos_token_id"]) == (1, [0, 2])


def test_local_paths_are_dropped_from_every_section():
    config = ModelConfig({"_name_or_path": "/home/a", "text_config": {"_name_or_path": "/home/b", "vocab_size": 7}})
    assert config.without_paths().values == {"text_config": {"vocab_size": 7}}


def test_an_unknown_type_has_no_defaults():
    config = ModelConfig({"model_type": "next_month", "vocab_size": 7})
    assert (config.vocab_size, config.hidden_size, config.tie_word_embeddings) == (7, None, None)


def test_edits_reach_the_decoder_inside_a_wrapper_and_leave_the_original():
    config = ModelConfig(wrapper_config("gemma3"))
    edited = config.with_vocab_size(512).with_tied(False)
    resolved = resolve_config(ModelConfig(edited.to_json()))
    assert resolved.text_config.vocab_size == 512 and "vocab_size" not in edited.values
    assert not resolved.tie_word_embeddings and not resolved.text_config.tie_word_embeddings
    assert config.values == wrapper_config("gemma3")


def test_an_edit_uses_the_model_types_own_name_for_a_key():
    config = ModelConfig({"model_type": "gpt2", "n_layer": 3}).with_values({"num_hidden_layers": 5})
    assert config.values == {"model_type": "gpt2", "n_layer": 5}


def test_a_wrappers_untyped_decoder_is_spelled_for_transformers_4():
    rope = {"full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 100.0}}
    text = ModelConfig({"model_type": "gemma3", "text_config": {"rope_parameters": rope}}).to_json()["text_config"]
    assert (text["rope_theta"], text["rope_local_base_freq"]) == (5e5, 100.0)


def test_token_ids_that_the_file_leaves_out_are_known():
    config = ModelConfig({"model_type": "gemma3", "boi_token_index": 5, "text_config": {"eos_token_id": 9}})
    assert config.implied_token_ids == {"eoi_token_index": 256000, "image_token_index": 262144}
    assert config.text.implied_token_ids == {"bos_token_id": 2, "pad_token_id": 0}
