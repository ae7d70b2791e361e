"""Everything that depends on the vocabulary follows it, or the expansion is refused by name."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from graft.models.config import ModelConfig
from graft.models.tokenizer.token_ids import renumber_config
from graft.models.vocabulary import VocabularyLayout
from graft.weights.header import Tensor
from tests.support.tiny import SAMPLE, VOCABULARY, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors
from tests.tokenizer.bases import expanded, refusal

CORPUS = SAMPLE / "ko.valid.jsonl"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def base_with(folder, extra, renamed=None, **config):
    """A model of a type that graft has no table for."""
    tensors = tiny_tensors(tiny_config(vocab_size=config.get("vocab_size", VOCABULARY)))
    tensors = {(renamed or {}).get(name, name): values for name, values in tensors.items()}
    return tiny_model(folder, tensors=tensors | extra, model_type="next_month", **config)


def add_token(base, out, check=expanded):
    return check(base, out, [], None, special="<|tool|>")


def test_tensors_under_any_known_name_follow_a_pruned_vocabulary(tmp_path):
    extra = {
        "model.embed_tokens_per_layer.weight": noise(VOCABULARY, 8),
        "model.layers.0.mlp.gate.tid2eid": np.arange(2 * VOCABULARY).reshape(-1, 2) % 7,
        "mtp.layers.0.embed_tokens.weight": noise(VOCABULARY, 4),
        "mtp.layers.0.shared_head.head.weight": noise(VOCABULARY, 5),
        "lm_head.logit_scale": noise(VOCABULARY),
    }
    renamed = {EMBEDDING: "backbone.embeddings.weight", HEAD: "head.weight"}
    sizes = {"vocab_size_per_layer_input": VOCABULARY, "padded_vocab_size": VOCABULARY}
    others = {"mtp_config": {"vocab_size": VOCABULARY}, "vision_config": {"vocab_size": VOCABULARY}}
    others |= {"encoder_config": {"vocab_size": 33}}
    base, out = base_with(tmp_path / "base", extra, renamed, **sizes, **others), tmp_path / "out"
    size = expanded(base, out, CORPUS, 200, prune=True)["vocab_size"]

    old, new, config = load_tensors(base), load_tensors(out), read_json(out / "config.json")
    kept = read_json(out / "graft_id_map.json")["old_ids"][:-200]
    assert size != VOCABULARY > len(kept)
    for name in (*extra, *renamed.values()):
        assert new[name].shape == (size, *old[name].shape[1:])
        np.testing.assert_array_equal(new[name][: len(kept)], old[name][kept])
    routes = new["model.layers.0.mlp.gate.tid2eid"]
    assert ((routes[:, 0] + 1) % 7 == routes[:, 1]).all()
    assert [config[key] for key in sizes] == [size, size] == [config["vocab_size"], config["mtp_config"]["vocab_size"]]
    assert [config["vision_config"], config["encoder_config"]] == [others["vision_config"], others["encoder_config"]]


@pytest.mark.parametrize(("head", "new_head"), [(VOCABULARY, VOCABULARY + 1), (512, 512)])
def test_an_unpadded_size_reaches_the_new_tokens(tmp_path, head, new_head):
    base = base_with(tmp_path / "base", {HEAD: noise(head, 32)}, vocab_size=512, unpadded_vocab_size=VOCABULARY)
    add_token(base, out := tmp_path / "out")
    assert read_json(out / "config.json")["unpadded_vocab_size"] == VOCABULARY + 1
    assert [len(load_tensors(out)[name]) for name in (EMBEDDING, HEAD)] == [512, new_head]


@pytest.mark.parametrize(
    ("extra", "config", "named"),
    [
        ({"model.layers.0.mlp.lookup.weight": noise(VOCABULARY, 4)}, {}, "mlp.lookup.weight"),
        ({"model.prior": noise(VOCABULARY)}, {}, "model.prior"),
        ({"final_logits_bias": noise(1, VOCABULARY)}, {}, "final_logits_bias"),
        ({"model.layers.0.ple.ngram_embedding.weight": noise(11, 4)}, {}, "ngram_embedding"),
        ({"lm_head.weight_scale": noise(1)}, {}, "lm_head.weight_scale"),
        ({EMBEDDING: noise(VOCABULARY + 8, 32)}, {}, EMBEDDING),
        ({"model.embed_tokens_per_layer.weight": noise(300, 4)}, {"vocab_size_per_layer_input": 300}, "first 300"),
        ({}, {"audio_config": {"vocab_offset": 380}}, "audio_config.vocab_offset"),
        ({}, {"additional_vocab_size": 2}, "additional_vocab_size"),
        ({}, {"draft_vocab_size": VOCABULARY}, "draft_vocab_size"),
    ],
)
def test_what_cannot_follow_is_refused_by_name(tmp_path, extra, config, named):
    assert named in add_token(base_with(tmp_path / "base", extra, **config), tmp_path / "out", refusal)


def test_a_width_that_equals_the_vocabulary_size_is_left_alone():
    config = tiny_config(hidden_size=VOCABULARY, intermediate_size=VOCABULARY)
    shapes = {name: values.shape for name, values in tiny_tensors(config).items()}
    shapes |= {"model.layers.0.mixer.D": (VOCABULARY,), "vision_tower.embed_tokens.weight": (VOCABULARY, 4)}
    tensors = {name: Tensor(name=name, dtype="F32", shape=shape) for name, shape in shapes.items()}
    layout = VocabularyLayout(ModelConfig(config), tensors)
    layout.require_resizable("tiny")
    assert set(layout.tensors) == {EMBEDDING, HEAD}


def test_quantized_experts_keep_their_bytes_and_their_settings(tmp_path):
    packed = {f"model.layers.0.mlp.experts.down_proj_{part}": np.full((2, VOCABULARY, 3), 7, np.uint8)
              for part in ("blocks", "scales")}  # fmt: skip
    base = base_with(tmp_path / "base", packed, quantization_config={"quant_method": "mxfp4"})
    add_token(base, out := tmp_path / "out")
    assert read_json(out / "config.json")["quantization_config"] == {"quant_method": "mxfp4"}
    for name, values in packed.items():
        np.testing.assert_array_equal(load_file(out / "model.safetensors")[name], values, strict=True)


def test_ids_move_under_every_spelling_but_not_those_of_another_vocabulary():
    def config(index):
        vision = {"image_token_id": index, "pad_token_id": 5}
        return {"im_start_id": index, "indicator_token_ids": [index], "vision_config": vision, "insert_layer_id": 5}

    assert renumber_config(ModelConfig(config(5)), {5: 3}.get).values == config(3)
