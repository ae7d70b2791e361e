import ml_dtypes
import numpy as np
import pytest
from tokenizers import Tokenizer

from graft.commands.expand import ExpandConfig, expand, planned_vocab_size
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.new_tokens import read_new_token_ids
from tests.support.tiny import VOCABULARY, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json
from tests.tokenizer.bases import KOREAN, expanded, sentencepiece_model, tokenizer_of

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("tied", "dtype", "size", "add", "new_size"),
    [
        (True, ml_dtypes.bfloat16, 384, 200, 640),
        (False, np.float32, 384, 128, 512),
        (False, np.float16, 500, 100, 500),
        (False, np.float32, 400, 100, 512),
    ],
)
def test_new_embeddings_are_means_and_all_else_stays(tmp_path, monkeypatch, tied, dtype, size, add, new_size):
    for module in ("graft.weights.reader", "graft.tokenizer.init.embeddings"):
        monkeypatch.setattr(f"{module}.BLOCK_VALUES", 1000)  # blocks that end inside a row
    config = {"tie_word_embeddings": tied, "vocab_size": size}
    old = tiny_tensors(tiny_config(**config), dtype=dtype)
    old |= {} if tied else {"lm_head.bias": np.linspace(-1, 1, size).astype(dtype)}
    base = tiny_model(tmp_path / "base", dtype=dtype, tensors=old, **config)
    expanded(base, out := tmp_path / "out", add=add)

    assert read_json(out / "config.json") == read_json(base / "config.json") | {"vocab_size": new_size}
    ids = range(VOCABULARY, VOCABULARY + add)
    assert read_new_token_ids(open_model(out)) == ids
    before, after = (Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (base, out))
    sub_tokens = [[token.id for token in before.model.tokenize(after.id_to_token(index))] for index in ids]
    new = load_tensors(out)
    assert new.keys() == old.keys()
    for name, values in old.items():
        if name == EMBEDDING or name.startswith("lm_head"):
            exact = values.astype(np.float32)
            means = np.array([exact[parts].mean(axis=0) for parts in sub_tokens]).astype(dtype)
            fresh = np.array([exact[:VOCABULARY].mean(axis=0, dtype=np.float64)] * (new_size - ids.stop))
            padding = values[ids.stop :] if new_size == size else fresh.astype(np.float32).astype(dtype)
            assert new[name].shape == (new_size, *values.shape[1:])
            assert new[name].tobytes() == values[:VOCABULARY].tobytes() + means.tobytes() + padding.tobytes()
        else:
            assert new[name].tobytes() == values.tobytes()


def test_a_new_character_starts_from_its_bytes_with_no_prefix_space(tmp_path):
    base = sentencepiece_model(tmp_path / "base")
    expanded(base, tmp_path / "out", add=400)
    index = tokenizer_of(tmp_path / "out").backend.token_to_id
    old, new = load_tensors(base)[EMBEDDING], load_tensors(tmp_path / "out")[EMBEDDING]
    byte_pieces = [index(piece) for piece in ("<0xEC>", "<0x9D>", "<0xB4>")]
    assert np.array_equal(new[index("이")], old[byte_pieces].mean(axis=0))
    assert np.array_equal(new[index("▁이")], old[[index("▁"), *byte_pieces]].mean(axis=0))


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_model_that_stores_another_head_is_untied(tmp_path, capsys, same):
    tensors = tiny_tensors(tiny_config())
    tensors |= {"lm_head.weight": tensors[EMBEDDING].copy()} if same else {}
    expanded(tiny_model(tmp_path / "base", tensors=tensors, tie_word_embeddings=True), tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is same
    assert ("untied" in capsys.readouterr().err) is not same


def test_a_family_that_ties_by_default_and_stores_another_head_is_untied(tmp_path, capsys):
    base = tiny_model(tmp_path / "base", model_type="gemma")
    config = read_json(base / "config.json")
    del config["tie_word_embeddings"]
    write_json(base / "config.json", config)
    result = expanded(base, tmp_path / "out", add=100)
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
    assert "untied" in capsys.readouterr().err
    assert result["curve"][-1]["added_parameters"] == 128 * 32 * 2


def test_every_tensor_that_is_indexed_by_token_grows(tmp_path):
    name, values = "model.embed_tokens_per_layer.weight", np.random.default_rng(0).random((VOCABULARY, 8), np.float32)
    tensors = tiny_tensors(tiny_config()) | {name: values}
    base = tiny_model(tmp_path / "base", tensors=tensors, vocab_size_per_layer_input=VOCABULARY)
    expanded(base, tmp_path / "out", add=100)
    written = load_tensors(tmp_path / "out")[name]
    assert len(written) == read_json(tmp_path / "out" / "config.json")["vocab_size_per_layer_input"] == 512
    np.testing.assert_array_equal(written[:VOCABULARY], values)


@pytest.mark.parametrize("change", ["add", "special", "words", "transplant"])
def test_the_planned_vocab_size_is_the_written_one(tiny, tmp_path, change):
    words = tmp_path / "words.txt"
    words.write_text("\n".join(chr(0xAC00 + 97 * index) * 2 for index in range(60)), encoding="utf-8")
    settings = {"add": {"add": 129, "corpus": KOREAN}, "special": {"special": "<|tool|>"}, "words": {"words": words}}
    if change == "transplant":
        expanded(tiny, tmp_path / "donor", add=300)
        settings["transplant"] = {"transplant": True, "donor": tmp_path / "donor"}
    config = ExpandConfig(model=tiny, init="mean", **settings[change])
    assert planned_vocab_size(config) == expand(config, tmp_path / "out")["vocab_size"] > VOCABULARY


def test_the_planned_vocab_size_starts_from_that_of_an_earlier_stage(tiny):
    assert planned_vocab_size(ExpandConfig(model=tiny, corpus="unread.txt", add=15000), 32000) == 47104


def test_new_embeddings_are_those_of_the_latest_expansion(tiny, tmp_path):
    assert read_new_token_ids(open_model(tiny)) is None
    expanded(tiny, tmp_path / "once", add=10)
    expanded(tmp_path / "once", tmp_path / "twice", add=20)
    assert read_new_token_ids(open_model(tmp_path / "twice")) == range(394, 414)


@pytest.mark.parametrize(
    ("record", "message"), [({"format": 2}, "Upgrade"), ({"format": 1, "count": 3}, "first_new_id")]
)
def test_an_unreadable_record_is_refused(tiny, record, message):
    write_json(tiny / "graft_vocabulary.json", record)
    with pytest.raises(InputError, match=message):
        read_new_token_ids(open_model(tiny))
