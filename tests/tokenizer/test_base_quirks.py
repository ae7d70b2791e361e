"""What published bases leave unsaid, or say oddly, in their tokenizers' files."""

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from graft.commands.inspect import InspectConfig, inspect
from graft.core.corpus import read_corpus
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from tests.support.files import amend
from tests.support.tiny import SAMPLE, read_json
from tests.tokenizer.bases import expanded, refusal, tokenizer_of, unreachable, with_only_vocab_and_merges
from tests.tokenizer.families import gemma_model

CORPUS = SAMPLE / "ko.valid.jsonl"


@pytest.mark.parametrize("has_json", [False, True])
def test_an_image_token_past_the_last_embedding_stops_nothing_and_keeps_its_id(tmp_path, has_json):
    base, out, image = gemma_model(tmp_path / "base"), tmp_path / "out", "<image_soft_token>"
    amend(base / "generation_config.json", bos_token_id=1)
    amend(base / "added_tokens.json", **{image: 512})
    if has_json:
        tokenizer_of(base).backend.save(str(base / "tokenizer.json"))
    assert "has only 512 embeddings" in refusal(base, out, CORPUS, 20)
    amend(base / "tokenizer_config.json", image_token=image)
    open_decoder(open_model(base))
    assert tokenizer_of(base).size == 512
    assert expanded(base, out, CORPUS, 20)["added"] == 21
    assert Tokenizer.from_file(str(out / "tokenizer.json")).token_to_id(image) == 512
    assert SentencePieceProcessor(str(out / "tokenizer.model")).id_to_piece(512) == image
    assert read_json(out / "added_tokens.json") == {image: 512} and unreachable(out, range(513, 533)) == []
    for model in (base, out):
        assert inspect(InspectConfig(models=str(model)))["findings"] == []


@pytest.mark.parametrize(
    ("settings", "side"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, "left"),
        ({"tokenizer_class": "LlamaTokenizer", "padding_side": "right"}, "right"),
        ({"tokenizer_class": "GemmaTokenizerFast"}, "left"),
        ({"tokenizer_class": "XLNetTokenizer"}, "left"),
        ({"tokenizer_class": "Qwen2Tokenizer"}, None),
    ],
)
def test_padding_stays_on_the_side_that_the_old_class_chose(tiny, tmp_path, settings, side):
    amend(tiny / "tokenizer_config.json", **settings)
    expanded(tiny, tmp_path / "out", [], None, special="<|tool|>")
    assert read_json(tmp_path / "out" / "tokenizer_config.json").get("padding_side") == side


def test_a_base_with_only_vocab_and_merges_expands_like_one_with_tokenizer_json(tiny, tmp_path):
    expanded(tiny, tmp_path / "expected", CORPUS, 20)
    expanded(with_only_vocab_and_merges(tiny), tmp_path / "out", CORPUS, 20)
    texts = list(read_corpus(CORPUS))
    assert tokenizer_of(tmp_path / "out").documents(texts) == tokenizer_of(tmp_path / "expected").documents(texts)


def test_a_vocabulary_file_that_cannot_be_edited_is_left_out(tiny, tmp_path, capsys):
    (tiny / "tekken.json").write_text("{}", encoding="utf-8")
    expanded(tiny, tmp_path / "out", CORPUS, 20)
    assert not (tmp_path / "out" / "tekken.json").exists()
    assert "tekken.json" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["chat_template.json", "additional_chat_templates/tool_use.jinja"])
def test_pruning_spares_and_keeps_a_template_in_any_file(tiny, tmp_path, file):
    (corpus := tmp_path / "korean.txt").write_text("하나 하나", encoding="utf-8")
    (tiny / file).parent.mkdir(exist_ok=True)
    (tiny / file).write_text('{"chat_template": " of the and"}', encoding="utf-8")
    expanded(tiny, tmp_path / "out", corpus, 1, prune=True)
    before, after = (len(tokenizer_of(model).encode([" of the and"])[0]) for model in (tiny, tmp_path / "out"))
    assert before == after < 6
    assert (tmp_path / "out" / file).read_bytes() == (tiny / file).read_bytes()


def test_pruning_spares_the_words_of_every_named_template(tiny, tmp_path):
    (corpus := tmp_path / "korean.txt").write_text("하나 하나", encoding="utf-8")
    amend(tiny / "tokenizer_config.json", chat_template=[{"name": "tool_use", "template": "of the and"}])
    expanded(tiny, tmp_path / "out", corpus, 1, prune=True)
    before, after = (len(tokenizer_of(model).encode(["of the and"])[0]) for model in (tiny, tmp_path / "out"))
    assert before == after < 6
    (tiny / "chat_template.jinja").write_bytes("päivää".encode("latin-1"))
    assert "cannot be read" in refusal(tiny, tmp_path / "other", corpus, 1, prune=True)
