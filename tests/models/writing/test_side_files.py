"""The rule for side files, and the end of every model folder."""

import json

import numpy as np
import pytest

from graft.commands.export import ExportConfig, export
from graft.commands.heal import HealConfig, heal
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.core.storage import locate
from graft.models.lookup import open_model
from graft.models.writing import folder as folder_writing
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.side_files import content, is_licence, licence_files, note_left_behind, side_files
from graft.weights.header import Tensor
from graft.weights.writer import Writer
from tests.support.files import amend, contents
from tests.support.tiny import tiny_model, write_json

OWN = {"generation_config.json", "tokenizer.json", "tokenizer_config.json"}  # of a tiny model
MODULES = [
    {"path": "", "type": "custom_st.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "../outside", "type": "sentence_transformers.models.Dense"},
]
CARRIED = {
    "LICENSE": "terms",
    "NOTICE.txt": "notice",
    "vocab.txt": "[PAD]",
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "processing_own.Own"}}),
    "processing_own.py": "",
    "modules.json": json.dumps(MODULES),
    "custom_st.py": "",
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "weights " * 20,
    "modeling_own.py": "import train\nfrom .layers import X\nfrom . import (\n    rope,  # secrets\n)\nexit(1)",
    "layers.py": "def load():\n    from .kernels.fast import run\n    from .modeling_own import Own",
    "rope.py": "",
    "kernels/__init__.py": "",
    "kernels/fast.py": "from ..common import x",
    "common.py": "",
    "tokenization_own.py": 'class Own:\n    vocab_files_names = {"vocab_file": "ice_text.model"}',
    "ice_text.model": "pieces",
    "qformer_tokenizer/vocab.txt": "[PAD]",
}
PRIVATE = [
    *(
        "secrets.env",
        "secrets.py",
        "train.py",
        "license_key.txt",
        "rent_notice.txt",
        "trainer_state.json",
        "optimizer.pt",
    ),
    *("data/corpus.jsonl", "backup/config.json", "2_Dense/notes.txt", "additional_chat_templates/notes.txt"),
]


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


@pytest.fixture
def cluttered(tiny):
    write_files(tiny, CARRIED | dict.fromkeys([*PRIVATE, "README.md", "../outside/config.json"], "{}"))
    amend(tiny / "config.json", auto_map={"AutoModel": "modeling_own.Own", "AutoConfig": "org/other--train.Config"})
    amend(tiny / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_own.Own", None]})
    return tiny


def test_what_a_loader_reads_is_carried_and_the_rest_is_listed(cluttered, capsys):
    files = side_files(model := open_model(cluttered))
    assert files.keys() == OWN | CARRIED.keys() and not capsys.readouterr().err
    note_left_behind(model, files)
    listed = " ".join(capsys.readouterr().err.split()).rpartition(": ")[2].removesuffix(".").split(", ")
    folders = {"data/corpus.jsonl": "data", "backup/config.json": "backup"}
    assert set(listed) == {"README.md", *(folders.get(name, name) for name in PRIVATE)}


def test_a_caller_with_its_own_tokenizer_gets_none_of_its_files(cluttered):
    left = (OWN | CARRIED.keys()) - side_files(open_model(cluttered), tokenizer=False).keys()
    assert left == {"tokenizer.json", "tokenizer_config.json", "vocab.txt", "additional_chat_templates/tool_use.jinja"}


@pytest.mark.parametrize(
    "command",
    [
        lambda model, out: reshard(ReshardConfig(model=model), out),
        lambda model, out: heal(HealConfig(model=model), out),
        lambda model, out: export(ExportConfig(model=model, format="hf"), out),
    ],
    ids=["reshard", "heal", "export"],
)
def test_a_copy_of_the_model_has_its_card_too(command, cluttered, place, monkeypatch):
    monkeypatch.setattr(folder_writing, "BLOCK_BYTES", 64)
    result = command(cluttered, place / "out")
    assert set(result["files"]) == {*OWN, *CARRIED, "README.md", "config.json", "model.safetensors"}
    assert {name: (place / "out" / name).read_bytes().decode() for name in CARRIED} == CARRIED


def test_a_model_on_the_hub_gives_the_same_files_and_no_others_are_fetched(cluttered, hub):
    hub.publish("org/model", cluttered)
    files = side_files(open_model("org/model"))
    assert {name: content(file) for name, file in files.items()} == {
        name: data for name, data in contents(cluttered).items() if name in {*OWN, *CARRIED}
    }
    assert not [request for request in hub.requests if request.path.endswith(("secrets.env", "corpus.jsonl"))]


def test_a_pipeline_keeps_the_parts_that_its_index_lists(tmp_path):
    tiny_model((source := tmp_path / "pipeline") / "text_encoder")
    write_json(source / "model_index.json", {"text_encoder": [], "tokenizer": [], "scheduler": ["own", "Scheduler"]})
    kept = ["tokenizer/vocab.json", "scheduler/scheduler_config.json", "scheduler/own.py"]
    write_files(source, dict.fromkeys([*kept, "tokenizer/notes.txt", "old/scheduler_config.json"], "{}"))
    assert side_files(open_model(source)).keys() == {"model_index.json", *kept}


def test_licences_are_known_in_any_script_and_private_documents_are_not_licences():
    licences = ["LICENSE_라이선스", "LICENSE-अनुज्ञा.md", "LICENSE-APACHE-2.0.txt", "LICENSES/MIT.txt", "LICENSE.MODEL"]
    assert all(map(is_licence, [*licences, "Tongyi Qianwen LICENSE AGREEMENT", "PROHIBITED_USE_POLICY.md"]))
    assert not any(map(is_licence, ["drivers_license.pdf", "notice to quit.txt", "license.key", "licenses_2024.jsonl"]))


def test_a_licence_that_cannot_be_fetched_stops_the_job(cluttered, hub, monkeypatch):
    hub.publish("org/model", cluttered)
    model = open_model("org/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"not in the Hub cache: LICENSE, NOTICE\.txt"):
        licence_files([model])


def test_each_licence_of_several_models_is_kept_once(tmp_path):
    models = [tiny_model(tmp_path / name) for name in "abc"]
    for model, text in zip(models, ["Apache", "MIT", "Apache"], strict=True):
        write_files(model, {"LICENSE.txt": text})
    assert licence_files(map(open_model, models)) == {"LICENSE.txt": b"Apache", "LICENSE-2.txt": b"MIT"}


def test_a_folder_has_no_config_until_all_else_is_written(tiny, tmp_path):
    out, config = locate(tmp_path / "out"), open_model(tiny).config
    writer = Writer(out, [Tensor("w", "F32", (2,))])
    start_folder(out, [writer])
    writer.write("w", 0, np.ones(2, np.float32))
    assert finish_folder(out, [writer], {"z.txt": b""}, config) == ["model.safetensors", "z.txt", "config.json"]
    start_folder(out, [writer])
    with pytest.raises(FileNotFoundError):
        finish_folder(out, [writer], {"z.txt": locate(tmp_path / "gone")}, config)
    assert not (out / "config.json").exists()
