import json

import numpy as np
import pytest
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models, normalizers, pre_tokenizers, trainers

from graft.models.tokenizer.reader import Tokenizer
from graft.trainer.data import encoding
from graft.trainer.data.encoding import cut, encode
from graft.trainer.data.tokens import DOCUMENT_START
from tests.support.outside import SMOL, cached_model
from tests.support.tiny import SAMPLE


def sample(name):
    return [json.loads(line)["text"] for line in (SAMPLE / name).read_text(encoding="utf-8").splitlines()]


PROSE = "\n\n".join(sample("ko.valid.jsonl") + sample("en.valid.jsonl"))
DOCUMENTS = [PROSE, "short", "".join(PROSE.split()), PROSE.replace(" ", "  \n\t "), "1234567" * 300 + " <|im_end|>"]


def sentencepiece_like(style):
    """These put a space before each text and merge across words, so a plain cut would change their tokens."""
    tokenizer = BackendTokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    if style == "llama 2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=1200, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(PROSE.splitlines(), trainer)
    return Tokenizer(tokenizer, 1, 2, True, frozenset([2]))


@pytest.mark.parametrize("style", ["tiny", "llama 2", "mistral", "smol"])
def test_documents_in_pieces_get_the_tokens_of_whole_ones(style, tokenizer, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 601)
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS_PER_CORE", 500)
    if style == "smol":
        tokenizer = Tokenizer(
            BackendTokenizer.from_file(str(cached_model(SMOL) / "tokenizer.json")), 0, 0, False, frozenset([0])
        )
    elif style != "tiny":
        tokenizer = sentencepiece_like(style)
    pieces = [piece for document in DOCUMENTS for piece in cut(document, tokenizer)]
    assert max(len(piece.text) for piece in pieces if "1234567" not in piece.text) <= 601 + 2 * 256
    whole = [[first | DOCUMENT_START, *rest] for first, *rest in tokenizer.documents(DOCUMENTS)]
    np.testing.assert_array_equal(np.concatenate(list(encode(DOCUMENTS, tokenizer))), np.concatenate(whole))
