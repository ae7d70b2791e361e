"""Every family and both methods, on scripts with no spaces and with combining marks."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from sentencepiece import SentencePieceProcessor

from tests.tokenizer.bases import any_text, expanded, tokenizer_of, unreachable
from tests.tokenizer.families import FAMILIES, SCRIPTS, made_up_text, write_documents

HELD_OUT = [made_up_text(script, 300, seed=2) for script in SCRIPTS]


@pytest.fixture(scope="module", params=[(f, method) for f in FAMILIES for method in ("bpe", "sentencepiece")], ids=str)
def each(request, tmp_path_factory):
    (family, method), folder = request.param, tmp_path_factory.mktemp("family")
    corpus = write_documents(folder / "corpus.jsonl", [made_up_text(script, 1500, seed=1) for script in SCRIPTS])
    base, out = FAMILIES[family](folder / "base"), folder / "out"
    result = expanded(base, out, corpus, 350, method=method, special=["<|tool|>"])
    pieces = SentencePieceProcessor(str(out / "tokenizer.model")) if (base / "tokenizer.model").exists() else None
    return SimpleNamespace(
        family=family, out=out, result=result, old=tokenizer_of(base), new=tokenizer_of(out), pieces=pieces
    )


def test_every_script_gets_shorter_by_reachable_tokens(each):
    assert each.old.backend.get_vocab().items() <= each.new.backend.get_vocab().items()
    assert unreachable(each.out, range(each.old.size, each.old.size + 350)) == []
    for old, new in zip(each.old.encode(HELD_OUT), each.new.encode(HELD_OUT), strict=True):
        assert len(new) < len(old) / 2.5
    assert each.result["vocab_size"] == (1024 if each.family == "qwen" else 768 if each.family == "gpt2" else 896)


def test_the_special_token_comes_last_and_text_cannot_give_it(each):
    last = each.old.size + 350
    assert each.new.backend.get_added_tokens_decoder()[last].special
    assert last not in each.new.encode(["<|tool|>"])[0]
    assert not each.pieces or (each.pieces.is_control(last) and each.pieces.id_to_piece(last) == "<|tool|>")


@settings(max_examples=25)
@given(text=any_text)
def test_any_text_decodes_as_before_in_no_more_tokens(each, text):
    for sample in (text, HELD_OUT[len(text) % 3][:40] + text):
        [old], [new] = each.old.encode([sample]), each.new.encode([sample])
        assert each.new.decode(new) == each.old.decode(old)
        assert len(new) <= len(old)
        assert not each.pieces or each.pieces.encode(sample) == new
