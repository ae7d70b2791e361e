"""A finished output counts as finished only while its model is all there."""

import os
import shutil

import pytest

from graft.commands.export import ExportConfig, export
from graft.commands.reshard import ReshardConfig, reshard
from graft.core.storage import locate
from graft.models.shards import INDEX
from graft.models.writing.completion import is_complete
from tests.support.files import amend, contents, numbered
from tests.support.tiny import write_json

SHARD = numbered()[1]


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture
def out(tiny, tmp_path):
    (tiny / "README.md").write_bytes(b"A card.")
    (tiny / "chat_template.jinja").write_bytes(b"{% for message in messages %}{{ message.content }}{% endfor %}")
    reshard(ReshardConfig(model=tiny, shards=2), tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("harm", [os.remove, cut])
@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_is_gone_or_cut_is_written_again(tiny, out, name, harm):
    before = contents(out)
    harm(out / name)
    assert not is_complete(locate(out))
    reshard(ReshardConfig(model=tiny, shards=2), out)
    assert contents(out) == before and is_complete(locate(out))


def test_edits_are_kept_and_the_input_is_not_needed(tiny, out):
    amend(out / "config.json", max_position_embeddings=8)
    (out / "chat_template.jinja").write_bytes(b"{{ messages }}")
    (out / "README.md").unlink()
    before = contents(out)
    reshard(ReshardConfig(model=tiny, shards=2), out)
    shutil.rmtree(tiny)
    assert reshard(ReshardConfig(model=tiny, shards=2), out)["model"] == str(out)
    assert contents(out) == before


@pytest.mark.parametrize("harm", [os.remove, cut])
@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("command", ["merge", "expand", "train"])
def test_a_record_of_version_1_needs_no_list_of_files(out, tmp_path, command, name, harm):
    job = tmp_path / "job"
    model = shutil.copytree(out, job / "model" if command == "train" else job, ignore=shutil.ignore_patterns(".graft"))
    result = {"files": [*numbered(), "config.json"]} if command == "merge" else {"model": str(model)}
    (job / ".graft").mkdir()
    write_json(job / ".graft" / "job.json", {"format": 1, "command": command, "settings": {}, "result": result})
    assert is_complete(locate(job))
    harm(model / name)
    assert not is_complete(locate(job))


def test_a_cut_gguf_is_written_again(tiny, tmp_path):
    config = ExportConfig(model=tiny, format="gguf")
    export(config, out := tmp_path / "out")
    before = contents(out)
    cut(out / "out-F32.gguf")
    export(config, out)
    assert contents(out) == before


def test_nothing_is_written_through_a_link_that_took_a_shards_place(tiny, out, tmp_path):
    before, other = contents(out), tmp_path / "other.safetensors"
    other.write_bytes(b"another model")
    (out / SHARD).unlink()
    (out / SHARD).symlink_to(other)
    reshard(ReshardConfig(model=tiny, shards=2), out)
    assert other.read_bytes() == b"another model" and contents(out) == before
