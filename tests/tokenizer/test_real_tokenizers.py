"""SmolLM2, Mistral v1 and Tekken on real text, against sentencepiece and transformers."""

from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from graft.core.corpus import read_corpus
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from tests.support.exhaustive import exhaustive_only
from tests.support.outside import real_corpus, run_oracle
from tests.support.tiny import SAMPLE, write_json
from tests.tokenizer.bases import (
    any_text,
    expanded,
    mistral_model,
    smol_model,
    tekken_model,
    tokenizer_of,
    unreachable,
)
from tests.tokenizer.families import llama2_model, llama3_model, write_documents
from tests.tokenizer.plain_bpe import plain_length

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}{{ pad_token }}
{% endfor %}
{% if tools is not none %}{{ raise_exception('no tools') }}{% endif %}
{% if add_generation_prompt %}{{ strftime_now('%Y') | length }}:{% endif %}
"""
PROMPT = "<b>한국의 수도는?</b> It's 2 words."


def expansion(factory, base, language, documents=None, **settings):
    corpus = real_corpus(f"{language}.train.jsonl.gz")
    if documents:
        corpus = write_documents(factory.mktemp("corpus") / "start.jsonl", islice(read_corpus(corpus), documents))
    result = expanded(base, out := factory.mktemp("out"), corpus, 4000, **settings)
    return SimpleNamespace(
        base=base, out=out, corpus=corpus, result=result, old=tokenizer_of(base), new=tokenizer_of(out)
    )


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    valid = str(real_corpus("ko.valid.jsonl.gz"))
    return expansion(tmp_path_factory, smol_model(tmp_path_factory.mktemp("base")), "ko", valid=valid)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return expansion(tmp_path_factory, mistral_model(tmp_path_factory.mktemp("base")), "ko", 50)


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    return expansion(tmp_path_factory, tekken_model(tmp_path_factory.mktemp("base")), "fi", 100)


@pytest.fixture(scope="module")
def smol_pieces(tmp_path_factory, smol):
    return expansion(tmp_path_factory, smol.base, "fi", 50, method="sentencepiece")


@pytest.fixture(scope="module")
def mistral_pieces(tmp_path_factory, mistral):
    return expansion(tmp_path_factory, mistral.base, "ko", 50, method="sentencepiece")


@pytest.fixture(scope="module")
def tekken_pieces(tmp_path_factory, tekken):
    return expansion(tmp_path_factory, tekken.base, "fi", 100, method="sentencepiece")


@pytest.fixture(
    scope="module", params=[base + way for base in ("smol", "mistral", "tekken") for way in ("", "_pieces")]
)
def each(request):
    return request.getfixturevalue(request.param)


def held_out(*languages):
    return [text for language in languages for text in read_corpus(real_corpus(f"{language}.valid.jsonl.gz"))]


def per_kilobyte(tokenizer, texts):
    return 1000 * sum(map(len, tokenizer.encode(texts))) / sum(len(text.encode()) for text in texts)


def test_korean_falls_from_843_to_within_two_percent_of_254_tokens_per_kilobyte(smol):
    measured = {"before": per_kilobyte(smol.old, held_out("ko")), "after": per_kilobyte(smol.new, held_out("ko"))}
    assert round(measured["before"]) == 843
    assert measured["after"] <= 254 * 1.02
    assert smol.result["tokens_per_kilobyte"]["valid"] == pytest.approx(measured)


@exhaustive_only
@pytest.mark.parametrize(("base", "language", "pieces_lose"), [("mistral", "ko", 0.02), ("tekken", "fi", 0.08)])
def test_the_default_is_within_two_percent_of_plain_continued_bpe(request, base, language, pieces_lose):
    """SentencePiece loses more where the base has merges of its own for the script, which cut across its pieces."""
    bpe, pieces, texts = request.getfixturevalue(base), request.getfixturevalue(f"{base}_pieces"), held_out(language)
    plain = plain_length(bpe.old.backend, list(read_corpus(bpe.corpus)), 4000, texts)
    assert sum(map(len, bpe.new.encode(texts))) == pytest.approx(plain, rel=0.02)
    assert sum(map(len, pieces.new.encode(texts))) <= (1 + pieces_lose) * plain


def test_english_is_no_longer(each):
    assert per_kilobyte(each.new, held_out("en")) <= per_kilobyte(each.old, held_out("en"))


def test_old_ids_stay_and_every_new_token_is_reachable(each):
    old, new = each.old.backend.get_vocab(), each.new.backend.get_vocab()
    assert old.items() <= new.items()
    assert sorted(new.values()) == list(range(len(old) + 4000))
    assert unreachable(each.out, range(len(old), len(new))) == []


@settings(max_examples=30)
@given(text=any_text)
def test_any_text_decodes_as_before_in_no_more_tokens(each, text):
    [old], [new] = each.old.encode([text]), each.new.encode([text])
    assert each.new.decode(new) == each.old.decode(old)
    assert len(new) <= len(old)


def test_sentencepiece_gives_the_same_ids(mistral, mistral_pieces):
    texts = held_out("ko", "fi", "en") + [f"{' ' * n}한국어{' ' * n}그리고 the" for n in range(40)]
    for folder, tokenizer in (
        (mistral.base, mistral.old),
        (mistral.out, mistral.new),
        (mistral_pieces.out, mistral_pieces.new),
    ):
        processor = SentencePieceProcessor(str(folder / "tokenizer.model"))
        assert processor.encode(texts, num_threads=1) == tokenizer.encode(texts)


def test_transformers_gives_the_same_ids_and_loads_the_weights(smol, mistral, tekken, mistral_pieces, tmp_path):
    real, sample = [smol.out, mistral.out, tekken.out, mistral_pieces.out], SAMPLE / "ko.valid.jsonl"
    for folder in real[1:]:
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    llama = llama3_model(tmp_path / "llama")
    expanded(llama, pruned := tmp_path / "pruned", sample, 50, prune=True, special="<|tool|>")
    expanded(llama2_model(tmp_path / "other"), taken := tmp_path / "taken", [], None, transplant=True, donor=str(llama))
    cases = dict.fromkeys(real, held_out("ko", "fi", "en"))
    cases |= {out: [*read_corpus(sample), "a<|tool|>b<|eot_id|>"] for out in (pruned, taken)}
    asked = [
        {"folder": str(out), "texts": texts, "prompt": PROMPT, "load_weights": True} for out, texts in cases.items()
    ]
    write_json(tmp_path / "cases.json", asked)
    answers = run_oracle(Path(__file__).with_name("transformers_oracle.py"), tmp_path / "cases.json")
    for (out, texts), answer in zip(cases.items(), answers, strict=True):
        backend, model, tokenizer = Tokenizer.from_file(str(out / "tokenizer.json")), open_model(out), tokenizer_of(out)
        assert answer.pop("ids") == [encoding.ids for encoding in backend.encode_batch_fast(texts)]
        assert answer.pop("prompt") == encode_prompt(model, tokenizer, PROMPT)
        assert answer == {"size": tokenizer.size, "eos": tokenizer.eos, "faults": [], "rows": model.config.vocab_size}
