"""The cheap reader of tokenizer files, and the table of what tokenizer classes imply."""

import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from graft.models.lookup import open_model
from graft.models.tokenizer.class_defaults import class_defaults, table_text
from graft.models.tokenizer.compare import group_tokenizers
from graft.models.tokenizer.files import CLASS_TABLE_FILE, TokenizerFiles, is_tokenizer_file
from graft.models.tokenizer.token_strings import is_byte_level
from tests.support.files import amend
from tests.support.multimodal import tiny_wrapper
from tests.support.tiny import write_json


def files_of(folder):
    return TokenizerFiles(open_model(folder))


def test_templates_are_found_in_every_place(tiny):
    write_json(tiny / "chat_template.json", {"chat_template": "processor"})
    assert files_of(tiny).chat_templates == {"default": "processor"}
    (tiny / "additional_chat_templates").mkdir()
    (tiny / "additional_chat_templates" / "rag.jinja").write_text("named", encoding="utf-8-sig")
    (tiny / "chat_template.jinja").write_bytes(b"file\r\n")
    assert files_of(tiny).chat_templates == {"default": "file\n", "rag": "named"}
    assert "additional_chat_templates/rag.jinja" in files_of(tiny).names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vocab.txt", True),
        ("tekken.json", True),
        ("dict.txt", True),
        ("prophetnet.tokenizer", True),
        ("spiece.model", True),
        ("additional_chat_templates/rag.jinja", True),
        ("additional_chat_templates/notes.txt", False),
        ("config.json", False),
    ],
)
def test_tokenizer_files_are_known_by_name(name, expected):
    assert is_tokenizer_file(name) is expected


def test_a_wrapper_may_state_its_stop_ids_in_its_text_decoder(tmp_path):
    folder = tiny_wrapper(tmp_path, "mistral3", eos_token_id=[0, 2])
    (folder / "generation_config.json").unlink()
    assert files_of(folder).stop_ids == [0, 2]
    amend(folder / "config.json", eos_token_id=None)
    write_json(folder / "generation_config.json", {"eos_token_id": None})
    assert files_of(folder).stop_ids == [0, 2]


def test_equal_vocabularies_are_parsed_once(tiny, tmp_path, monkeypatch):
    parse, parsed = TokenizerFiles.parse_vocabulary, []
    monkeypatch.setattr(TokenizerFiles, "parse_vocabulary", lambda files: parsed.append(files) or parse(files))
    copies = [shutil.copytree(tiny, tmp_path / f"copy{index}") for index in range(3)]
    amend(copies[1] / "tokenizer_config.json", eos_token="<|im_end|>")
    groups = group_tokenizers([open_model(folder) for folder in copies])
    assert [group.members for group in groups] == [[0, 2], [1]]
    assert len(parsed) == 1


def test_a_union_merge_an_inspection_and_an_expansion_do_not_import_transformers(tiny, tmp_path):
    script = """
import sys
from graft.commands.expand import ExpandConfig, expand
from graft.commands.inspect import InspectConfig, inspect
from graft.commands.merge import MergeConfig, merge

base, expanded, merged = sys.argv[1:]
expand(ExpandConfig(model=base, special="<|tool|>"), expanded)
models = [{"model": model, "parameters": {"weight": 1}} for model in (base, expanded)]
merge(MergeConfig(merge_method="linear", models=models, tokenizer_source="union", chat_template="chatml"), merged)
inspect(InspectConfig(models=merged))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tiny, tmp_path / "expanded", tmp_path / "merged"], check=True)


def test_the_table_of_class_defaults_is_that_of_the_installed_transformers():
    stored = CLASS_TABLE_FILE.read_text(encoding="utf-8")
    assert stored == table_text(), "run python -m graft.models.tokenizer.class_defaults"


def test_a_model_that_names_no_class_has_that_of_its_type(tmp_path):
    folder = tiny_wrapper(tmp_path, "gemma3")
    assert class_defaults(files_of(folder)) == {}
    write_json(folder / "tokenizer_config.json", {})
    assert class_defaults(files_of(folder))["padding_side"] == "left"


@pytest.mark.parametrize(
    ("steps", "expected"), [([pre_tokenizers.ByteLevel()], True), ([pre_tokenizers.Metaspace()], False)]
)
def test_a_byte_level_step_is_found_inside_a_sequence(steps, expected):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), *steps])
    assert is_byte_level(tokenizer) is expected
