"""What the release's other commands wrote: expansions, reshards, healed models and exports."""

import json
from types import SimpleNamespace

import pytest

from tests.compatibility.release import Snapshot, keep_finished
from tests.compatibility.support import (
    assert_keeps_values,
    current,
    current_json,
    file_versions,
    shard_bytes,
    weighted,
    write_inputs,
)
from tests.support.files import amend
from tests.support.tiny import read_json, tiny_model, write_yaml

# By output: the command, and an option that makes it another job.
COMMANDS = {
    "expanded": ("expand base {} --corpus text/ko.train.jsonl --add 60 --init mean", "--seed 1"),
    "pruned": ("expand base {} --corpus text/ko.train.jsonl --add 60 --init mean --prune", "--add 50"),
    "merged": ("merge merge.yaml {}", "--set dtype=float16"),
    "resharded": ("reshard base {} --shards 3 --dtype bf16", "--shards 2"),
    "joined.safetensors": ("reshard resharded {}", "--dtype f32"),
    "healed": ("heal damaged {} --reference base", "--reference first"),
    "exported": ("export base {} --format hf --dtype bf16", "--dtype f16"),
    "newer-resharded": ("reshard newer {}", "--shards 2"),
    "newer-exported": ("export newer {} --format hf", "--dtype f16"),
    "gguf": ("export base {} --format gguf --dtype q8_0", "--dtype f16"),
    "exported.gguf": ("export base {} --format gguf --dtype q8_0", "--dtype f16"),
}


@pytest.fixture(scope="module")
def old(release, tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("outputs"))
    write_yaml(folder / "merge.yaml", {"merge_method": "linear", "models": weighted("first", "second")})
    # The release spelled these settings otherwise, and its records hold hashes of what it wrote.
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    newer = tiny_model(folder / "newer", rope_parameters=rope, _name_or_path="/home/me/base")
    amend(newer / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    commands = {out: command.format(out) for out, (command, _) in COMMANDS.items()}
    stopped = Snapshot(folder / "stopped", ".graft/written.json", count=3)
    results = release.run(folder, commands | {"stopped": "reshard base stopped"}, [stopped])
    return SimpleNamespace(folder=folder, results=results, stopped=stopped, finished=keep_finished(stopped.folder))


@pytest.mark.parametrize("out", COMMANDS)
def test_a_finished_output_is_left_as_it_is_and_other_settings_are_refused(old, out):
    command, change = COMMANDS[out]
    before = file_versions(old.folder / out)
    assert_keeps_values(current_json(old.folder, command.format(out)), old.results[out])
    current(old.folder, f"{command.format(out)} {change}", code=2)
    assert file_versions(old.folder / out) == before


def test_a_stopped_reshard_keeps_what_is_written_and_ends_with_the_same_bytes(old):
    out = old.stopped.restore()
    assert 0 < read_json(out / ".graft" / "written.json")["bytes"] < old.results["stopped"]["bytes"]

    def mark(shard):
        """Inverts the first byte after the header, which stays so only if it is not written again."""
        data = bytearray(shard.read_bytes())
        data[8 + int.from_bytes(data[:8], "little")] ^= 0xFF
        return bytes(data)

    partial = out / "model.safetensors.partial"
    partial.write_bytes(mark(partial))
    current(old.folder, "reshard base stopped")
    assert shard_bytes(out) == {"model.safetensors": mark(old.finished / "model.safetensors")}


def test_an_expansion_gives_the_same_ids_and_the_same_records_of_them(old, tmp_path):
    current(old.folder, COMMANDS["pruned"][0].format(tmp_path))
    for name in ("graft_id_map.json", "graft_vocabulary.json", "tokenizer.json"):
        assert_keeps_values(read_json(tmp_path / name), read_json(old.folder / "pruned" / name))
    assert shard_bytes(tmp_path) == shard_bytes(old.folder / "pruned")


def test_an_export_keeps_the_record_of_new_tokens(old, tmp_path):
    current(old.folder, f"export expanded {tmp_path} --format hf")
    assert read_json(tmp_path / "graft_vocabulary.json") == {"format": 1, "first_new_id": 384, "count": 60}


def test_a_hub_export_is_recognized_and_updated(release, writable_hub, tmp_path):
    model = tiny_model(tmp_path / "model")
    tiny_model(tmp_path / "other", seed=1)
    (model / "notes.txt").write_bytes(b"notes")
    commands = {
        "hf": "export model hf://org/korean --format hf",
        "gguf": "export model hf://org/korean --format gguf --dtype q8_0",
    }
    results = release.run(tmp_path, commands)
    repository = writable_hub.repositories["org/korean"]
    commits, files = list(repository.commits), dict(repository.files)
    assert "notes.txt" in files

    for name, command in commands.items():
        assert_keeps_values(current_json(tmp_path, command), results[name])
    current(tmp_path, "export other hf://org/korean --format hf", code=2)
    assert list(repository.commits) == commits

    (model / "notes.txt").unlink()
    amend(model / "config.json", max_position_embeddings=512)
    current(tmp_path, commands["hf"])
    assert repository.files.keys() == files.keys() - {"notes.txt"} | {"README.md", "graft_card.json"}
    assert json.loads(repository.files["config.json"])["max_position_embeddings"] == 512
    assert repository.files["korean-Q8_0.gguf"] == files["korean-Q8_0.gguf"]
