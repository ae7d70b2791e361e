import pickle

import pytest
from hypothesis import given
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, processors

from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.chat import encode_prompt
from graft.tokenizer.pieces import pieces
from tests.support.tiny import SAMPLE, VOCABULARY, tiny_model, write_json
from tests.tokenizer.bases import any_text, codec_of, sentencepiece_model


def prompt(folder, text="a"):
    return encode_prompt(open_model(folder), codec_of(folder), text)


def test_text_that_spells_a_special_token_stays_text_even_after_a_prompt_or_a_pickle(tiny):
    write_json(tiny / "tokenizer_config.json", {"chat_template": "<|im_start|>"})
    codec = codec_of(tiny)
    assert encode_prompt(open_model(tiny), codec, "") == [1]
    for copy in (codec, pickle.loads(pickle.dumps(codec))):
        [ids] = copy.encode(["<|im_start|>"])
        assert 1 not in ids
        assert copy.decode(ids) == "<|im_start|>"


def test_a_document_has_bos_only_if_the_tokenizer_adds_it(tiny, tmp_path):
    plain, llama = codec_of(tiny), codec_of(sentencepiece_model(tmp_path / "llama"))
    assert plain.documents(["a b"]) == [[*plain.encode(["a b"])[0], 0]]
    assert llama.documents(["a b"]) == [[1, *llama.encode(["a b"])[0], 2]]
    assert (plain.size, llama.size) == (VOCABULARY, 512)


def test_the_tokenizer_config_outranks_the_model_config(tiny):
    write_json(tiny / "tokenizer_config.json", {"bos_token": None, "eos_token": {"content": "<|im_end|>"}})
    write_json(tiny / "generation_config.json", {"eos_token_id": [0, 1]})
    codec = codec_of(tiny)
    assert (codec.bos, codec.eos, codec.start, codec.stop_ids) == (None, 2, 2, {0, 1, 2})


def test_stored_truncation_and_padding_are_ignored(tiny):
    expected = codec_of(tiny).encode(["one two three", "a"])
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding()
    tokenizer.save(str(tiny / "tokenizer.json"))
    assert codec_of(tiny).encode(["one two three", "a"]) == expected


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
        codec_of(tiny)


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
    assert codec_of(folder).encode(texts) == SentencePieceProcessor(str(folder / "tokenizer.model")).encode(texts)


def test_without_legacy_no_space_follows_a_special_token(tmp_path):
    folder = sentencepiece_model(tmp_path)
    for legacy, expected in ((True, "▁a"), (False, "a")):
        write_json(folder / "tokenizer_config.json", {"legacy": legacy})
        assert codec_of(folder).backend.encode("a</s>a").tokens == ["<s>", "▁a", "</s>", expected]


def test_without_a_template_a_prompt_is_the_start_token_and_the_text(tiny):
    assert prompt(tiny, "a <|im_end|>") == [0, *codec_of(tiny).encode(["a <|im_end|>"])[0]]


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
    ],
)
def test_a_failing_template_is_explained(tiny, template, message):
    write_json(tiny / "tokenizer_config.json", {"chat_template": template})
    with pytest.raises(InputError, match=message):
        prompt(tiny)


def test_pieces_are_whole_characters(tiny):
    assert pieces(codec_of(tiny), "a the한😀") == [("a", 1), (" the", 1), ("한", 3), ("😀", 4)]


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    plain, trimming = (codec_of(tiny_model(tmp_path_factory.mktemp("tiny"))) for _ in range(2))
    trimming.tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return plain, trimming, codec_of(sentencepiece_model(tmp_path_factory.mktemp("llama")))


@given(any_text)
def test_pieces_cover_the_text_and_its_tokens(codecs, text):
    for codec in codecs:
        cut = pieces(codec, text)
        assert "".join(piece for piece, _ in cut) == text
        assert sum(count for _, count in cut) == len(codec.encode([text])[0])
        assert all(piece for piece, _ in cut)
