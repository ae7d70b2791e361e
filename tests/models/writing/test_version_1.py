"""Outputs whose job record has version 1, from a model of which other side files were copied."""

import hashlib

import pytest

from graft.commands.reshard import ReshardConfig, reshard
from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.models.lookup import open_model
from tests.support.files import amend
from tests.support.tiny import read_json, write_json

PINNED = ["backup/config.json", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


def test_a_finished_reshard_is_recognised_until_its_input_changes(tiny, tmp_path):
    for name in ("backup/config.json", "checkpoint-5/config.json", "checkpoint-5/optimizer.pt", "vocab.txt"):
        (tiny / name).parent.mkdir(exist_ok=True)
        (tiny / name).write_bytes(b"{}")
    result = reshard(ReshardConfig(model=tiny), out := tmp_path / "out")
    shard = (out / "model.safetensors").read_bytes()
    header = shard[: 8 + int.from_bytes(shard[:8], "little")]
    hashes = [hashlib.sha256((tiny / name).read_bytes()).hexdigest() for name in PINNED]
    remembered = {"pins": {}, "input": digest(open_model(tiny).stored.fingerprint, header.hex(), *hashes)}
    record = out / ".graft" / "job.json"
    write_json(record, read_json(record) | {"format": 1, "remembered": remembered})

    assert reshard(ReshardConfig(model=tiny), out) == result
    amend(tiny / "generation_config.json", eos_token_id=2)
    with pytest.raises(InputError, match="has changed"):
        reshard(ReshardConfig(model=tiny), out)
