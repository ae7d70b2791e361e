import ml_dtypes
import numpy as np
import pytest
from tokenizers import Tokenizer

from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.new_rows import read_new_rows, rows_after_adding
from tests.support.tiny import VOCABULARY, load_tensors, read_json, tiny_config, tiny_model, tiny_tensors, write_json
from tests.tokenizer.bases import codec_of, expanded, sentencepiece_model

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("tied", "dtype", "rows", "add", "new_rows"),
    [
        (True, ml_dtypes.bfloat16, 384, 200, 640),
        (False, np.float32, 384, 128, 512),
        (False, np.float16, 500, 100, 500),
        (False, np.float32, 400, 100, 512),
    ],
)
def test_new_rows_are_means_and_all_else_stays(tmp_path, monkeypatch, tied, dtype, rows, add, new_rows):
    for module in ("graft.weights.reader", "graft.tokenizer.tables"):
        monkeypatch.setattr(f"{module}.BLOCK_VALUES", 1000)  # blocks that end inside a row
    config = {"tie_word_embeddings": tied, "vocab_size": rows}
    old = tiny_tensors(tiny_config(**config), dtype=dtype)
    old |= {} if tied else {"lm_head.bias": np.linspace(-1, 1, rows).astype(dtype)}
    base = tiny_model(tmp_path / "base", dtype=dtype, tensors=old, **config)
    expanded(base, out := tmp_path / "out", add=add)

    assert read_json(out / "config.json") == read_json(base / "config.json") | {"vocab_size": new_rows}
    ids = range(VOCABULARY, VOCABULARY + add)
    assert read_new_rows(open_model(out)) == ids
    before, after = (Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (base, out))
    sub_tokens = [[token.id for token in before.model.tokenize(after.id_to_token(index))] for index in ids]
    new = load_tensors(out)
    assert new.keys() == old.keys()
    for name, values in old.items():
        if name == EMBEDDING or name.startswith("lm_head"):
            exact = values.astype(np.float32)
            means = np.array([exact[parts].mean(axis=0) for parts in sub_tokens]).astype(dtype)
            fresh = np.array([exact[:VOCABULARY].mean(axis=0, dtype=np.float64)] * (new_rows - ids.stop))
            padding = values[ids.stop :] if new_rows == rows else fresh.astype(np.float32).astype(dtype)
            assert new[name].shape == (new_rows, *values.shape[1:])
            assert new[name].tobytes() == values[:VOCABULARY].tobytes() + means.tobytes() + padding.tobytes()
        else:
            assert new[name].tobytes() == values.tobytes()


def test_a_new_character_starts_from_its_bytes_with_no_prefix_space(tmp_path):
    base = sentencepiece_model(tmp_path / "base")
    expanded(base, tmp_path / "out", add=400)
    index = codec_of(tmp_path / "out").backend.token_to_id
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


def test_the_rows_are_known_from_the_config(tiny, tmp_path):
    assert rows_after_adding(tiny_config(), 129) == expanded(tiny, tmp_path / "out", add=129)["vocab_size"] == 640
    assert rows_after_adding({"vocab_size": 32000}, 15000) == 47104


def test_new_rows_are_those_of_the_latest_expansion(tiny, tmp_path):
    assert read_new_rows(open_model(tiny)) is None
    expanded(tiny, tmp_path / "once", add=10)
    expanded(tmp_path / "once", tmp_path / "twice", add=20)
    assert read_new_rows(open_model(tmp_path / "twice")) == range(394, 414)


@pytest.mark.parametrize(
    ("record", "message"), [({"format": 2}, "Upgrade"), ({"format": 1, "count": 3}, "first_new_id")]
)
def test_an_unreadable_record_is_refused(tiny, record, message):
    write_json(tiny / "graft_vocabulary.json", record)
    with pytest.raises(InputError, match=message):
        read_new_rows(open_model(tiny))
