"""Expansion of Gemma 3 and Mistral 3 through their text decoders."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from graft.commands.expand import ExpandConfig, expand, planned_vocab_size
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from tests.support.files import amend
from tests.support.multimodal import LAYOUTS, PROCESSOR_FILES, WRAPPER_TYPES, tiny_wrapper, vision_tensors
from tests.support.tiny import SAMPLE, VOCABULARY, load_tensors, read_json, write_json
from tests.tokenizer.bases import expanded, tokenizer_of
from tests.tokenizer.families import llama3_model

CORPUS = SAMPLE / "ko.valid.jsonl"
IMAGE, BREAK = "<image_soft_token>", "[IMG_BREAK]"


def wrapper(folder, model_type, layout="published"):
    """As in Gemma 3, the image tokens follow the ordinary ones, and padding follows them."""
    tiny_wrapper(folder, model_type, layout=layout, vocab_size=VOCABULARY + 64)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([IMAGE, BREAK])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"image_token": IMAGE}
    amend(folder / "tokenizer_config.json", **named, extra_special_tokens=named, processor_class="AnyProcessor")
    amend(folder / "processor_config.json", image_break_token=BREAK)
    amend(folder / "config.json", image_token_index=VOCABULARY)
    return folder


def check_wrapper(base, out, layout="published"):
    """Asserts that all that the model needs for images is as it was. Returns the new config."""
    old, new, config = load_tensors(base), load_tensors(out), read_json(out / "config.json")
    assert vision_tensors(old).keys() == vision_tensors(new).keys() != set()
    for name, values in vision_tensors(old).items():
        assert new[name].tobytes() == values.tobytes()
    for name in PROCESSOR_FILES:
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert config["vision_config"] == read_json(base / "config.json")["vision_config"]
    assert "vocab_size" not in config
    embedding, ids = f"{LAYOUTS[layout][0]}embed_tokens.weight", tokenizer_of(out).backend.get_vocab()
    assert config["image_token_index"] == ids[IMAGE]
    np.testing.assert_array_equal(new[embedding][[ids[IMAGE], ids[BREAK]]], old[embedding][VOCABULARY:][:2])
    assert open_decoder(open_model(out)).architecture.vocab_size == config["text_config"]["vocab_size"]
    return config


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_new_tokens_follow_the_image_tokens(tmp_path, model_type, layout):
    base, out = wrapper(tmp_path / "base", model_type, layout), tmp_path / "out"
    result = expanded(base, out, CORPUS, 100)
    assert (result["first_new_id"], result["vocab_size"]) == (VOCABULARY + 2, 512)
    old = read_json(base / "config.json")
    assert check_wrapper(base, out, layout) == old | {"text_config": old["text_config"] | {"vocab_size": 512}}
    assert load_tensors(out).keys() == load_tensors(base).keys()


@pytest.mark.parametrize("init", ["calibrated", "distill", "focus", "omp"])
@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_every_init_works_through_the_text_decoder(tmp_path, model_type, init):
    base, out = wrapper(tmp_path / "base", model_type), tmp_path / "out"
    settings = {"omp": {"donor": base}, "focus": {}}.get(init, {"init_tokens": 256})
    assert expanded(base, out, CORPUS, 20, init=init, **settings)["init"] == init
    check_wrapper(base, out)
    assert all(np.isfinite(values).all() for values in load_tensors(out).values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_untying_adds_the_head_where_the_layout_has_it(tmp_path, layout):
    base, out = wrapper(tmp_path / "base", "gemma3", layout), tmp_path / "out"
    expanded(base, out, CORPUS, 20, untie=True)
    config = check_wrapper(base, out, layout)
    assert load_tensors(out).keys() - load_tensors(base).keys() == {f"{LAYOUTS[layout][1]}lm_head.weight"}
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_pruning_moves_the_ids_of_the_wrapper_and_its_decoder(tmp_path, model_type):
    base, out = wrapper(tmp_path / "base", model_type), tmp_path / "out"
    config = read_json(base / "config.json")
    config["text_config"]["pad_token_id"] = config["vision_config"]["pad_token_id"] = VOCABULARY + 1
    write_json(base / "config.json", config)
    pruned = expanded(base, out, CORPUS, 20, prune=True)["pruned"]
    config = check_wrapper(base, out)
    assert pruned > 0
    assert config["image_token_index"] == config["text_config"]["pad_token_id"] - 1 == VOCABULARY - pruned


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_a_transplant_keeps_the_image_tokens_after_the_donors(tmp_path, model_type):
    base, donor, out = wrapper(tmp_path / "base", model_type), llama3_model(tmp_path / "donor"), tmp_path / "out"
    settings = ExpandConfig(model=base, donor=donor, transplant=True)
    assert expand(settings, out)["vocab_size"] == planned_vocab_size(settings)
    config, theirs = check_wrapper(base, out), tokenizer_of(donor)
    assert tokenizer_of(out).backend.get_vocab() == theirs.backend.get_vocab() | {IMAGE: 503, BREAK: 504}
    assert config["eos_token_id"] == config["text_config"]["eos_token_id"] == theirs.eos
    kept = {"image_token": IMAGE, "extra_special_tokens": {"image_token": IMAGE}, "processor_class": "AnyProcessor"}
    assert kept.items() <= read_json(out / "tokenizer_config.json").items()


def test_an_id_that_the_config_leaves_to_its_default_is_written_when_it_moves(tmp_path):
    base, donor = tiny_wrapper(tmp_path / "base", "mistral3"), llama3_model(tmp_path / "donor")
    config = read_json(base / "config.json")
    del config["image_token_index"]
    write_json(base / "config.json", config)
    expanded(base, tmp_path / "out", [], None, transplant=True, donor=donor)
    moved = read_json(tmp_path / "out" / "config.json")["image_token_index"]
    assert tokenizer_of(tmp_path / "out").backend.id_to_token(moved) == tokenizer_of(base).backend.id_to_token(10)
