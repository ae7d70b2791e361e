"""Tokenizer files that transformers 4 and 5 would read differently."""

import json

import pytest
from tokenizers import Tokenizer, processors

from graft.core.errors import InputError
from graft.models.lookup import open_model
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.portable import portable_files, require_one_spelling
from tests.support.files import amend
from tests.support.tiny import tokenizer_json, write_json
from tests.tokenizer.bases import expanded, tokenizer_of

BOS, BOS_ID = "<|im_start|>", 1
ADDS_BOS = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, BOS_ID)])
ADDS_EOS = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])


def definition(processor):
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.post_processor = processor
    return tokenizer.to_str(pretty=True).encode()


def changes(settings, processor=None, folder=""):
    files = {"tokenizer_config.json": json.dumps(settings).encode(), "tokenizer.json": definition(processor)}
    files = {folder + name: data for name, data in files.items()}
    changed = portable_files(files, files.__getitem__)
    assert portable_files(files, (files | changed).__getitem__) == {}
    return {name.removeprefix(folder): json.loads(data) for name, data in changed.items()}


@pytest.mark.parametrize("folder", ["", "tokenizer_2/"])
def test_the_spellings_of_version_5_become_those_of_both(folder):
    named = {"image_token": "<image>"}
    saved = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<a>", "<b>"]}
    saved |= {"additional_special_tokens": ["<b>"], "model_specific_special_tokens": named}
    assert changes(saved, folder=folder) == {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "additional_special_tokens": ["<b>", "<a>"],
            "model_specific_special_tokens": named,
            "extra_special_tokens": named,
        }
    }


def test_files_that_are_right_or_damaged_are_not_rewritten():
    assert changes({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "bos_token": BOS}, ADDS_BOS) == {}
    assert changes({"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "extra_special_tokens": {}}) == {}
    assert portable_files(["tokenizer_config.json"], lambda name: b"{") == {}


@pytest.mark.parametrize(("name", "processor"), [("LlamaTokenizer", None), ("GPTNeoXTokenizer", ADDS_BOS)])
def test_version_4_is_told_when_its_default_differs_from_tokenizer_json(name, processor):
    settings = changes({"tokenizer_class": name}, processor)["tokenizer_config.json"]
    assert settings["add_bos_token"] is (processor is not None)


@pytest.mark.parametrize("processor", [None, processors.ByteLevel(), ADDS_EOS])
def test_a_bos_that_only_the_config_states_goes_into_tokenizer_json(processor):
    changed = changes({"add_bos_token": True, "bos_token": {"content": BOS}}, processor)
    old, new = Tokenizer.from_buffer(definition(processor)), Tokenizer.from_str(json.dumps(changed["tokenizer.json"]))
    assert new.encode("a b").ids == [BOS_ID, *old.encode("a b").ids]


def test_a_bos_that_only_the_config_states_starts_documents_and_survives_an_expansion(tiny, tmp_path):
    before = tokenizer_of(tiny)
    amend(tiny / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", add_bos_token=True, bos_token=BOS)
    tokenizer = tokenizer_of(tiny)
    assert tokenizer.documents(["a"]) == [[BOS_ID, *before.documents(["a"])[0]]]
    assert tokenizer.without_config_bos().documents(["a"]) == before.documents(["a"])
    assert tokenizer.backend.to_str() == before.backend.to_str() and not tokenizer.adds_eos
    expanded(tiny, tmp_path / "out", [], None, special="<|tool|>")
    assert Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode("").ids == [BOS_ID]


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"tokenizer_class": "LlamaTokenizer", "add_eos_token": True}, [BOS_ID], [0]),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True}, [], [0]),
        ({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, [BOS_ID], []),
        ({"tokenizer_class": "LlamaTokenizer", "backend": "tokenizers"}, [], []),
        ({"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": True}, [], []),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True, "add_eos_token": True}, [], []),
    ],
)
def test_the_config_frames_a_text_only_if_the_class_reads_it(tiny, settings, before, after):
    settings = settings | {"bos_token": BOS, "eos_token": "<|endoftext|>"}
    plain = json.loads(definition(None))
    written = Tokenizer.from_str(json.dumps(changes(settings).get("tokenizer.json", plain)))
    assert written.encode("a b").ids == [*before, *written.encode("a b", add_special_tokens=False).ids, *after]
    write_json(tiny / "tokenizer_config.json", settings)
    tokenizer = tokenizer_of(tiny)
    assert (tokenizer.adds_bos, tokenizer.adds_eos) == (bool(before), bool(after))


def test_two_spellings_that_disagree_are_refused(tiny):
    (tiny / "tokenizer.json").write_bytes(definition(ADDS_BOS))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False, "eos_token": "<|im_end|>"}
    write_json(tiny / "tokenizer_config.json", settings)
    write_json(tiny / "special_tokens_map.json", {"eos_token": "<|endoftext|>"})
    with pytest.raises(InputError, match=r"(?s)add_bos_token: false.*`eos_token` is"):
        require_one_spelling(TokenizerFiles(open_model(tiny)))
    amend(tiny / "tokenizer_config.json", add_bos_token=True, eos_token="<|endoftext|>")
    require_one_spelling(TokenizerFiles(open_model(tiny)))
