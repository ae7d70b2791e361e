"""The files beside the merged weights."""

from tests.merge.support import average, edit_json, family, fine_tune, run
from tests.support.tiny import read_json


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
