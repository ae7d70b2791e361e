import json

import pytest
from hypothesis import given
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models

from graft.core.corpus import read_corpus
from graft.tokenizer import expand as expansion
from graft.tokenizer.learn.base import PieceRules
from tests.support.tiny import SAMPLE, VOCABULARY, read_json, tiny_model, write_json
from tests.tokenizer.bases import any_text, expanded, refusal, sentencepiece_model, tokenizer_of, unreachable

HELD_OUT = [*read_corpus(SAMPLE / "ko.valid.jsonl"), *read_corpus(SAMPLE / "en.valid.jsonl")]


def processor(folder):
    return SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    """A lone tokenizer.model with a chat token beside it, expanded, and expanded again."""
    base = sentencepiece_model(tmp_path_factory.mktemp("base"), rows=513)
    write_json(base / "added_tokens.json", {"<|im_end|>": 512})
    write_json(base / "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}})
    once, out = tmp_path_factory.mktemp("once"), tmp_path_factory.mktemp("twice")
    expanded(base, once, add=300)
    expanded(once, out, add=700)
    return base, out, tokenizer_of(base), tokenizer_of(out), processor(out)


def test_tokenizer_model_gains_the_added_token_then_falling_scores(twice):
    _, out, _, tokenizer, pieces = twice
    assert tokenizer.eos == pieces.piece_to_id("<|im_end|>") == 512
    assert pieces.is_control(512)
    assert [pieces.id_to_piece(i) for i in range(len(pieces))] == [
        tokenizer.backend.id_to_token(i) for i in range(1513)
    ]
    scores = [min(pieces.get_score(i) for i in range(513)), *(pieces.get_score(i) for i in range(513, 1513))]
    assert scores == sorted(set(scores), reverse=True)
    assert unreachable(out, range(513, 1513)) == []
    assert pieces.encode(HELD_OUT) == tokenizer.encode(HELD_OUT)


@given(any_text)
def test_both_files_agree_on_any_text_and_it_round_trips(twice, text):
    _, _, base, tokenizer, pieces = twice
    [old], [new] = base.encode([text]), tokenizer.encode([text])
    assert new == pieces.encode(text)
    assert tokenizer.decode(new) == base.decode(old)
    assert len(new) <= len(old)


def test_a_folder_with_only_tokenizer_json_gives_the_same_tokens(twice, tmp_path):
    base = sentencepiece_model(tmp_path / "base", rows=513)
    (base / "tokenizer.model").unlink()
    twice[2].backend.save(str(base / "tokenizer.json"))
    expanded(base, tmp_path / "out", add=300)
    assert tokenizer_of(tmp_path / "out").backend.get_vocab().items() <= twice[3].backend.get_vocab().items()
    assert not (tmp_path / "out" / "tokenizer.model").exists()


@pytest.mark.parametrize("string", ["▁한국", "▁päivä", "食べる", "▁नमस्ते", "▁مَرْحَبًا", "...", "▁("])
def test_pieces_that_sentencepiece_would_train(string):
    assert PieceRules().allow(string)


@pytest.mark.parametrize("string", ["▁▁한", "한▁", "다.", "a한", "▁1", "1년", "\t\t", "가" * 17])
def test_pieces_that_sentencepiece_would_not_train(string):
    assert not PieceRules().allow(string)


def test_added_tokens_keep_their_ids_wherever_they_are_declared(tmp_path):
    base = tiny_model(tmp_path / "base", vocab_size=VOCABULARY + 2)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|eot|>"])
    tokenizer.save(str(base / "tokenizer.json"))
    settings = {"eos_token": "<|eot|>", "added_tokens_decoder": {VOCABULARY + 1: {"content": "<tool>"}}}
    write_json(base / "tokenizer_config.json", settings)
    assert expanded(base, tmp_path / "out")["first_new_id"] == VOCABULARY + 2
    written = Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert written.encode("<|eot|><tool>").ids == [VOCABULARY, VOCABULARY + 1]
    assert sorted(written.get_vocab().values()) == list(range(VOCABULARY + 202))


@pytest.mark.parametrize("form", [" ".join, list])
def test_every_side_file_fits_the_new_tokenizer(tiny, tmp_path, form):
    definition = read_json(tiny / "tokenizer.json")
    definition["model"]["merges"] = old = list(map(form, definition["model"]["merges"]))
    write_json(tiny / "tokenizer.json", definition)
    Tokenizer.from_file(str(tiny / "tokenizer.json")).model.save(str(tiny))
    write_json(tiny / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "vocab_size": VOCABULARY})
    (tiny / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8")
    expanded(tiny, out := tmp_path / "out")

    merges = read_json(out / "tokenizer.json")["model"]["merges"]
    assert merges[: len(old)] == old
    assert {type(merge) for merge in merges} == {type(old[0])}
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    expected = tokenizer.encode(HELD_OUT[0]).ids
    tokenizer.model = models.BPE.from_file(str(out / "vocab.json"), str(out / "merges.txt"))
    assert tokenizer.encode(HELD_OUT[0]).ids == expected
    wanted = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "vocab_size": VOCABULARY + 200,
        "eos_token": "<|endoftext|>",
    }
    assert wanted.items() <= read_json(out / "tokenizer_config.json").items()
    assert tokenizer_of(out).eos == tokenizer_of(tiny).eos
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (tiny / name).read_bytes()


def swap_two_ids(definition):
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_two_ids, "would move the token"),
        (lambda definition: definition["model"]["merges"].pop(), "would never produce"),
        (lambda definition: definition.update(decoder=None), "would decode the text"),
    ],
)
def test_a_faulty_result_is_never_written(tiny, tmp_path, monkeypatch, damage, message):
    def damaged_editor(*arguments, edit=expansion.edit_tokenizer):
        editor = edit(*arguments)
        damage(definition := json.loads(editor.files["tokenizer.json"]))
        editor.files["tokenizer.json"] = json.dumps(definition).encode()
        return editor

    monkeypatch.setattr(expansion, "edit_tokenizer", damaged_editor)
    assert message in refusal(tiny, tmp_path / "out")
