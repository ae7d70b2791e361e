import base64
import hashlib
import pickle

import pytest
from hypothesis import given
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, processors

from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import ChatTemplate, encode_prompt
from graft.models.tokenizer.files import TokenizerFiles
from graft.tokenizer.statistics import pieces
from tests.support.tiny import SAMPLE, VOCABULARY, tiny_model, write_json
from tests.tokenizer.bases import (
    any_text,
    expanded,
    mistral_model,
    sentencepiece_model,
    tokenizer_of,
    with_only_vocab_and_merges,
    without_tokenizer,
)
from tests.tokenizer.families import gemma_model


def prompt(folder, text="a"):
    return encode_prompt(open_model(folder), tokenizer_of(folder), text)


def test_text_that_spells_a_special_token_stays_text_even_after_a_prompt_or_a_pickle(tiny):
    write_json(tiny / "tokenizer_config.json", {"chat_template": "<|im_start|>"})
    tokenizer = tokenizer_of(tiny)
    assert encode_prompt(open_model(tiny), tokenizer, "") == [1]
    for copy in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        [ids] = copy.encode(["<|im_start|>"])
        assert 1 not in ids
        assert copy.decode(ids) == "<|im_start|>"


def test_a_document_has_bos_only_if_the_tokenizer_adds_it(tiny, tmp_path):
    plain, llama = tokenizer_of(tiny), tokenizer_of(sentencepiece_model(tmp_path / "llama"))
    assert plain.documents(["a b"]) == [[*plain.encode(["a b"])[0], 0]]
    assert llama.documents(["a b"]) == [[1, *llama.encode(["a b"])[0], 2]]
    assert (plain.size, llama.size) == (VOCABULARY, 512)


def test_the_tokenizer_config_outranks_the_model_config(tiny):
    write_json(tiny / "tokenizer_config.json", {"bos_token": None, "eos_token": {"content": "<|im_end|>"}})
    write_json(tiny / "generation_config.json", {"eos_token_id": [0, 1]})
    tokenizer = tokenizer_of(tiny)
    assert (tokenizer.bos, tokenizer.eos, tokenizer.start, tokenizer.stop_ids) == (None, 2, 2, {0, 1, 2})


def test_stored_truncation_and_padding_are_ignored(tiny):
    expected = tokenizer_of(tiny).encode(["one two three", "a"])
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding()
    tokenizer.save(str(tiny / "tokenizer.json"))
    assert tokenizer_of(tiny).encode(["one two three", "a"]) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("tokenizer_config.json", '{"eos_token": null}', "no end-of-text token"),
        ("added_tokens.json", '{"<a>": "first"}', "lists its added tokens wrongly"),
    ],
)
def test_damaged_files_are_named(tiny, name, text, message):
    (tiny / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        tokenizer_of(tiny)


@pytest.mark.parametrize(
    "options",
    [
        {"add_dummy_prefix": False, "user_defined_symbols": ["the", "\n"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
)
def test_a_lone_tokenizer_model_gives_the_ids_of_sentencepiece(tmp_path, options):
    folder = sentencepiece_model(tmp_path, **options)
    texts = [*read_corpus(SAMPLE / "en.valid.jsonl"), "  ｆｕｌｌ   width \n 한국어  ", " ", ""]
    assert tokenizer_of(folder).encode(texts) == SentencePieceProcessor(str(folder / "tokenizer.model")).encode(texts)


@pytest.mark.parametrize(
    ("model", "digest"),
    [(mistral_model, "cd0f33ccff8fe171"), (sentencepiece_model, "091cf146d3e10958"), (gemma_model, "e2b6ef0c596306e4")],
)
def test_a_converted_tokenizer_keeps_the_definition_that_token_caches_are_keyed_by(tmp_path, model, digest):
    definition = tokenizer_of(model(tmp_path)).backend.to_str()
    assert hashlib.sha256(definition.encode()).hexdigest()[:16] == digest


def test_vocab_and_merges_alone_give_the_ids_of_tokenizer_json(tiny):
    texts = list(read_corpus(SAMPLE / "en.valid.jsonl"))
    expected = tokenizer_of(tiny).documents(texts)
    assert tokenizer_of(with_only_vocab_and_merges(tiny)).documents(texts) == expected
    write_json(tiny / "tokenizer_config.json", {"tokenizer_class": "TheModelsOwnTokenizer"})
    with pytest.raises(InputError, match="without a class that reads it"):
        tokenizer_of(tiny)


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    folder = without_tokenizer(tmp_path / "base")
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"unused"]
    tekken = {
        "config": {"pattern": r" ?\w+|.", "default_num_special_tokens": 4, "default_vocab_size": 261},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(piece).decode()} for i, piece in enumerate(pieces)],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    write_json(folder / "tekken.json", tekken)
    tokenizer = tokenizer_of(folder)
    assert tokenizer.documents(["abc"]) == [[1, 260, 4 + ord("c"), 2]]
    parsed = TokenizerFiles(open_model(folder)).parse_vocabulary()
    assert parsed == [tokenizer.backend.id_to_token(index) for index in range(261)]
    expanded(folder, tmp_path / "out", [], None, special="<|tool|>")
    assert tokenizer_of(tmp_path / "out").documents(["abc"]) == tokenizer.documents(["abc"])
    write_json(folder / "tekken.json", {})
    with pytest.raises(InputError, match="cannot convert its tekken"):
        tokenizer_of(folder)


def test_without_legacy_no_space_follows_a_special_token(tmp_path):
    folder = sentencepiece_model(tmp_path)
    for legacy, expected in ((True, "▁a"), (False, "a")):
        write_json(folder / "tokenizer_config.json", {"legacy": legacy})
        assert tokenizer_of(folder).backend.encode("a</s>a").tokens == ["<s>", "▁a", "</s>", expected]


def test_without_a_template_a_prompt_is_the_start_token_and_the_text(tiny):
    assert prompt(tiny, "a <|im_end|>") == [0, *tokenizer_of(tiny).encode(["a <|im_end|>"])[0]]


def test_a_processors_template_is_used_if_there_is_no_other(tiny):
    write_json(tiny / "chat_template.json", {"chat_template": "<|im_start|>"})
    assert prompt(tiny) == [1]
    write_json(tiny / "tokenizer_config.json", {"chat_template": "<|im_end|>"})
    assert prompt(tiny) == [2]


def test_a_template_gets_the_special_tokens_that_the_class_implies(tiny):
    write_json(
        tiny / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "chat_template": "{{ pad_token }}"}
    )
    assert prompt(tiny) == [0]


def test_a_template_that_asks_for_the_date_gets_the_same_one_on_any_day():
    text = """{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") + strftime_now( '년 %m' ) }}{% endif %}"""
    assert ChatTemplate(text, {}).render([]) == "26 Jul 2024년 07"


def test_the_template_file_outranks_the_default_of_named_templates(tiny):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "<|im_start|>"}]
    write_json(tiny / "tokenizer_config.json", {"chat_template": named})
    assert prompt(tiny) == [1]
    (tiny / "chat_template.jinja").write_text("<|im_end|>", encoding="utf-8")
    assert prompt(tiny) == [2]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for %}", "chat template"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "has not ended after"),
    ],
)
def test_a_failing_template_is_explained(tiny, template, message):
    write_json(tiny / "tokenizer_config.json", {"chat_template": template})
    with pytest.raises(InputError, match=message):
        prompt(tiny)


def test_pieces_are_whole_characters(tiny):
    assert pieces(tokenizer_of(tiny), "a the한😀") == [("a", 1), (" the", 1), ("한", 3), ("😀", 4)]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    plain, trimming = (tokenizer_of(tiny_model(tmp_path_factory.mktemp("tiny"))) for _ in range(2))
    trimming.backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return plain, trimming, tokenizer_of(sentencepiece_model(tmp_path_factory.mktemp("llama")))


@given(any_text)
def test_pieces_cover_the_text_and_its_tokens(tokenizers, text):
    for tokenizer in tokenizers:
        cut = pieces(tokenizer, text)
        assert "".join(piece for piece, _ in cut) == text
        assert sum(count for _, count in cut) == len(tokenizer.encode([text])[0])
        assert all(piece for piece, _ in cut)
