"""An export is for others: it names no local path, holds no NaN, and is as private as its source until it is shared."""

import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from graft.export.local_paths import cleaned_files
from tests.export.support import exported, refusal
from tests.support.files import amend, contents, plant
from tests.support.tiny import load_tensors, read_json, tiny_model

MERGE_CARD = """\
Made by graft 0.1.0 with the `linear` method, from these models:

- `clients/secret bank/base`: `fingerprint 0123`
- `/secret/tuned+/secret/lora`: `fingerprint 4567`
- `org/name`: `org/name@{commit}`

```yaml
models:
- model: clients/secret
    bank/base
- model: /secret/tuned+/secret/lora
- model: org/name
```
""".format(commit="a" * 40)


def test_no_exported_file_names_a_local_folder(tiny, tmp_path):
    amend(tiny / "config.json", _name_or_path="secret/base", vision={"name_or_path": "secret/a", "tower": "/secret/b"})
    amend(tiny / "tokenizer_config.json", tokenizer_file="C:\\secret\\tokenizer.json", unk_token="/a/b")
    (tiny / "README.md").write_bytes(f"{MERGE_CARD}Trained on /home/secret/ko.jsonl.".encode())
    save_file(load_tensors(tiny), tiny / "model.safetensors", {"ss_dirs": '{"/mnt/secret/images": 3}'})
    exported(tiny, out := tmp_path / "out", "hf")
    assert [name for name, data in contents(out).items() if b"secret" in data] == []
    assert read_json(out / "config.json")["vision"] == {"tower": "b"}
    assert read_json(out / "tokenizer_config.json")["unk_token"] == "/a/b"
    assert b"- model: base\n- model: tuned+lora\n- model: org/name\n" in (out / "README.md").read_bytes()


def test_a_path_under_any_root_of_this_machine_is_cut(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", {"/gpfs", "/usr"}.__contains__)
    card = b"Trained on /gpfs/secret/ko.jsonl by /usr/bin/env, see /docs/use.md"
    assert cleaned_files({"README.md": card}) == {"README.md": card.replace(b"/gpfs/secret/", b"")}


def test_what_only_looks_like_a_path_stays():
    card = b"POST /v1/chat/completions to https://example.org/data/x, see [this](./docs/use.md), and add /no_think </s>"
    assert cleaned_files({"README.md": card, "config.json": b'{"prompt": "/think", "tower": "org/clip"}'}) == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_never_exported(tmp_path, dtype, value):
    model = plant(tiny_model(tmp_path / "model", dtype=dtype), ("lm_head.weight", (383, 31), value))
    assert "lm_head.weight holds a value that is not finite" in refusal(model, tmp_path / "out", "hf")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
@pytest.mark.parametrize(("name", "format"), [("out", "hf"), ("out", "gguf"), ("out.gguf", "gguf")])
def test_an_export_of_private_weights_is_private(tiny, tmp_path, name, format):
    (tiny / "model.safetensors").chmod(0o600)
    exported(tiny, out := tmp_path / name, format)
    assert [path for path in (out, *out.rglob("*")) if path.stat().st_mode & 0o077] == []
