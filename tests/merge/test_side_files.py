"""The files beside the merged weights."""

import pytest

from graft.commands.merge import MergeConfig, check
from graft.core.errors import InputError
from tests.merge.support import average, edit_json, family, fine_tune, run
from tests.support.tiny import read_json, write_json


def write_texts(folder, texts):
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


def test_every_inputs_licence_is_carried_once(tmp_path):
    a, b, c = family(tmp_path)[1]
    write_texts(a, {"LICENSE": "first", "NOTICE": "notice"})
    write_texts(b, {"LICENSE": "second"})
    write_texts(c, {"LICENSE": "first", "USE_POLICY.md": "policy"})
    run(average(a, b, c), tmp_path / "out")
    expected = {"LICENSE": "first", "LICENSE-2": "second", "NOTICE": "notice", "USE_POLICY.md": "policy"}
    assert {name: (tmp_path / "out" / name).read_text(encoding="utf-8") for name in expected} == expected
    assert not (tmp_path / "out" / "LICENSE-3").exists()


def test_the_code_that_auto_map_names_is_carried_and_other_files_are_not(tmp_path):
    a, b = family(tmp_path, 2)[1]
    edit_json(a / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.OwnModel"})
    write_texts(a, {"modeling_own.py": "from .helpers import x\n", "helpers.py": "x = 1\n", "train.py": ""})
    write_texts(a, {"README.md": "Another model's card."})
    edit_json(b / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]})
    write_texts(b, {"tokenization_own.py": ""})
    run(average(a, b, tokenizer_source=b, write_model_card=False), tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").glob("*.py")} == {
        "modeling_own.py",
        "helpers.py",
        "tokenization_own.py",
    }
    assert "auto_map" in read_json(tmp_path / "out" / "config.json")
    assert not (tmp_path / "out" / "README.md").exists()


def test_a_variant_of_the_usual_weights_file_brings_its_folders_files(tmp_path):
    folders = [fine_tune(tmp_path / str(seed), seed) for seed in (1, 2)]
    files = [(folder / "model.safetensors").rename(folder / "model.fp16.safetensors") for folder in folders]
    run(average(*files), tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json")["model_type"] == "llama"
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (folders[0] / "tokenizer.json").read_bytes()


def test_no_file_names_a_local_path(tmp_path):
    a, b = (fine_tune(tmp_path / "private" / name / "model", 1, _name_or_path="/private/base") for name in "ab")
    run(average(a, b, tokenizer_source=b), tmp_path / "out")
    assert not [file.name for file in (tmp_path / "out").glob("[!.]*") if b"private" in file.read_bytes()]
    assert "tokenizer_source: model-2" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_the_model_of_a_run_is_named_after_its_run(tmp_path):
    models = [fine_tune(tmp_path / "private" / name / "model", seed) for seed, name in enumerate(("slow", "fast"))]
    for model in models:
        (model.parent / ".graft").mkdir()
        write_json(model.parent / ".graft" / "job.json", {"command": "train", "settings": {}, "result": {"step": 1}})
    run(average(*models), tmp_path / "out")
    for file in ("README.md", "mergekit_config.yml"):
        text = (tmp_path / "out" / file).read_text(encoding="utf-8")
        assert "model: slow" in text and "model: fast" in text and "private" not in text


def test_files_left_behind_are_listed_by_the_merge_and_not_by_its_check(tmp_path, said):
    write_texts(model := fine_tune(tmp_path / "m", 1), {"notes.txt": ""})
    check(MergeConfig(**average(model)))
    assert said == []
    run(average(model), tmp_path / "out")
    assert sum("notes.txt" in text for text in said) == 1


def test_a_modules_own_weights_are_copied_if_equal_and_refused_if_not(tmp_path):
    models = family(tmp_path, 2)[1]
    for model in models:
        write_json(model / "modules.json", [{"path": "2_Dense"}])
        (model / "2_Dense").mkdir()
        write_texts(model, {"2_Dense/model.safetensors": "the same"})
    run(average(*models), tmp_path / "out")
    assert (tmp_path / "out" / "2_Dense" / "model.safetensors").read_bytes() == b"the same"
    write_texts(models[1], {"2_Dense/model.safetensors": "trained"})
    with pytest.raises(InputError, match=r"2_Dense/model\.safetensors differs"):
        run(average(*models), tmp_path / "refused")
