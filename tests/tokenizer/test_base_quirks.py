"""What published bases leave unsaid, or say oddly, in their tokenizers' files."""

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from graft.commands.inspect import InspectConfig, inspect
from graft.models.lookup import open_model
from graft.trainer.model.stored import open_decoder
from tests.support.files import amend
from tests.support.tiny import SAMPLE, read_json
from tests.tokenizer.bases import codec_of, expanded, refusal, unreachable
from tests.tokenizer.families import gemma_model

CORPUS = SAMPLE / "ko.valid.jsonl"


@pytest.mark.parametrize("has_json", [False, True])
def test_an_image_token_past_the_last_row_stops_nothing_and_keeps_its_id(tmp_path, has_json):
    base, out, image = gemma_model(tmp_path / "base"), tmp_path / "out", "<image_soft_token>"
    amend(base / "generation_config.json", bos_token_id=1)
    amend(base / "added_tokens.json", **{image: 512})
    if has_json:
        codec_of(base).backend.save(str(base / "tokenizer.json"))
    assert "has only 512 rows" in refusal(base, out, CORPUS, 20)
    amend(base / "tokenizer_config.json", image_token=image)
    open_decoder(open_model(base))
    assert codec_of(base).size == 512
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
        ({"tokenizer_class": "Qwen2Tokenizer"}, None),
    ],
)
def test_padding_stays_on_the_side_that_the_old_class_chose(tiny, tmp_path, settings, side):
    amend(tiny / "tokenizer_config.json", **settings)
    expanded(tiny, tmp_path / "out", [], None, special="<|tool|>")
    assert read_json(tmp_path / "out" / "tokenizer_config.json").get("padding_side") == side


def test_pruning_spares_the_words_of_every_named_template(tiny, tmp_path):
    (corpus := tmp_path / "korean.txt").write_text("하나 하나", encoding="utf-8")
    amend(tiny / "tokenizer_config.json", chat_template=[{"name": "tool_use", "template": "of the and"}])
    expanded(tiny, tmp_path / "out", corpus, 1, prune=True)
    before, after = (len(codec_of(model).encode(["of the and"])[0]) for model in (tiny, tmp_path / "out"))
    assert before == after < 6
    (tiny / "chat_template.jinja").write_bytes("päivää".encode("latin-1"))
    assert "cannot be read" in refusal(tiny, tmp_path / "other", corpus, 1, prune=True)
