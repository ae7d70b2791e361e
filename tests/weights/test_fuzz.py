"""Damaged and hostile files, read in a process with little memory and little CPU time."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.files import pickled, pickled_tensor, save_pickle, save_zip, state_dict_opcodes

READER = """
import json, os, resource
from graft.core.errors import InputError
from graft.models.lookup import open_model
import graft.weights.pickled

with open("/proc/self/statm") as status:
    used = int(status.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
causes = {}
for name in os.listdir():
    try:
        weights = open_model(name).weights
        causes[name] = sum(len(weights.read_bytes(t.name, 0, t.size)) for t in weights.tensors.values())
    except InputError as error:
        causes[name] = error.cause
print(json.dumps(causes))
"""
TENSORS = {"a": np.ones((2, 3), np.float32), "b": np.ones((3, 2), np.float32).T, "c": np.ones((), np.float32)}
STORAGES = {name: values.tobytes() for name, values in TENSORS.items()}
PIECES = [b"9" * 20, b"-1", b"1e400", b"[", b'"', b"\\ud800", b"\xff" * 4, b"\x7f" * 8, b"(", b"t", b"R", b"2", b"h\0"]
BOMBS = {
    "doubling": (b"})" + b"2\x86" * 60 + b"Ns", "nests too much"),
    "memo doubling": (b"})" + b"q\0h\0\x86" * 60 + b"Ns", "nests too much"),
    "deep": (b"})" + b"\x85" * 500_000 + b"Ns", "nests too much"),
    "memo index": (b"}r\xff\xff\xff\x7f", "damaged"),
    "long bytes": (b"\x8e" + (1 << 40).to_bytes(8, "little"), "not a whole torch file"),
    "repeated": (b"}" + pickled("w") + pickled_tensor("c", (1 << 25, 1 << 25), (0, 0)) + b"s", "larger than the file"),
    "listed name": (b"}" + pickled("w") + pickled_tensor([["c"]], (), ()) + b"s", "no proper name"),
}


def mutated(data, chance):
    for _ in range(chance.randint(1, 3)):
        at, piece = chance.randrange(len(data)), chance.choice([*PIECES, b"", *(chance.randbytes(1) for _ in range(9))])
        data = data[:at] + piece + data[at + chance.choice([0, 1, len(piece)]) :]
    return data


def with_length(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_readers_give_values_or_a_clean_error_within_their_limits(tmp_path):
    chance, whole = random.Random(0), save(TENSORS, {"key": "value"})
    end = 8 + int.from_bytes(whole[:8], "little")
    archive = save_pickle(tmp_path / "whole.bin", TENSORS).read_bytes()
    for number in range(250):
        (tmp_path / f"file{number}.safetensors").write_bytes(mutated(whole, chance))
        (tmp_path / f"header{number}.safetensors").write_bytes(with_length(mutated(whole[8:end], chance), whole[end:]))
        (tmp_path / f"zip{number}.bin").write_bytes(mutated(archive, chance))
        save_zip(tmp_path / f"pickle{number}.bin", mutated(state_dict_opcodes(TENSORS), chance), STORAGES)
    for name, (opcodes, _) in BOMBS.items():
        save_zip(tmp_path / f"{name}.bin", opcodes, STORAGES)
    (tmp_path / "huge.safetensors").write_bytes((1 << 33).to_bytes(8, "little"))
    os.truncate(tmp_path / "huge.safetensors", 1 << 34)

    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}  # each arena reserves address space
    done = subprocess.run([sys.executable, "-c", READER], cwd=tmp_path, capture_output=True, env=environment)
    (tmp_path / "huge.safetensors").unlink()
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    causes = json.loads(done.stdout)
    assert causes["whole.bin"] == 52 and "100 MB" in causes["huge.safetensors"]
    assert not [name for name, (_, cause) in BOMBS.items() if cause not in str(causes[f"{name}.bin"])]
    for kind in ("file", "header", "zip", "pickle"):
        outcomes = {type(cause) for name, cause in causes.items() if name.startswith(kind)}
        assert outcomes == {int, str}, kind
