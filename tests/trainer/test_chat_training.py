"""Runs on conversations, on folders, and with a part of the data held out."""

import json
import shutil
from pathlib import Path

import pytest

from graft.commands.train import TrainConfig, preflight
from graft.core.errors import InputError
from tests.support.command import graft, graft_json
from tests.support.outside import run_oracle
from tests.support.tiny import SAMPLE, write_yaml
from tests.support.training import metrics, train_here, train_settings

ORACLE = Path(__file__).parent / "oracles" / "chat.py"


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def test_the_first_loss_is_that_of_transformers_and_the_model_answers_and_stops_there(tiny, tmp_path):
    chats = [chat(f"Is {'it ' * n}so?", "yes", "Sure?", "yes") if n % 2 else chat("Say no.", "no") for n in range(4)]
    data = [{"path": write_lines(tmp_path / "chats.jsonl", [{"messages": each} for each in chats]), "format": "chat"}]
    settings = {"data": data, "sequence_length": 256, "batch_size": 1, "steps": 60, "checkpoint": {}}
    train_here(tiny, tmp_path / "run", **settings)
    request = {"base": str(tiny), "trained": str(tmp_path / "run" / "model"), "chats": chats}
    answer = run_oracle(ORACLE, json.dumps(request))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(answer["loss"], rel=1e-5)
    assert answer["generated"] == "no<|im_end|>"


def test_epochs_of_chat_and_a_folder_of_text_with_a_fraction_held_out(tiny, tmp_path):
    texts = [{"text": f"Document {number} of the corpus."} for number in range(100)]
    write_lines(tmp_path / "corpus" / "train.jsonl", [*texts, *texts[:25], {"text": None}])
    write_lines(tmp_path / "corpus" / "test.jsonl", texts[98:])
    chats = write_lines(tmp_path / "chats.jsonl", [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(50)])
    data = [str(tmp_path / "corpus"), {"path": chats, "format": "chat"}]
    settings = train_settings(tiny, data=data, steps=None, epochs=2, valid={"test": data[0]}, valid_fraction=0.2)
    config = write_yaml(tmp_path / "train.yaml", settings | {"sequence_length": 64, "checkpoint": {}})
    summary = graft_json("train", config, tmp_path / "run", "--dry-run")["summary"]
    assert list(summary["epochs"]["train"].values()) == pytest.approx([2, 2], rel=0.15)
    assert summary["duplicates"]["train"] == {data[0]: pytest.approx(0.2, abs=0.05), chats: 0}

    said = graft("train", config, tmp_path / "run").stderr
    held_out = {
        file.name.partition("-")[0]: file.read_bytes().count(b"\n") for file in (tmp_path / "run/valid").iterdir()
    }
    assert "1 null or empty, 2 also in `valid`, " in said and f"{held_out['chats']} held out" in said
    assert said.count("will see 2") == 2 and "of the documents of" in said
    first, *_, last = metrics(tmp_path / "run")
    assert all(last[f"bits_per_byte/{name}"] < first[f"bits_per_byte/{name}"] for name in ("test", "corpus", "chats"))
    assert {"loss/corpus", "loss/chats"} <= last.keys()
    assert preflight(TrainConfig(**settings | {"sequence_length": 64}), tmp_path / "run")["steps"] == last["step"]


def test_rendered_chat_is_refused_until_its_markers_are_decided(tiny, tmp_path):
    rendered = [{"text": f"<|im_start|>user\n{number}<|im_end|>"} for number in range(9)]
    stray = [*rendered[:3], *({"text": f"{number}<|endoftext|>"} for number in range(9))]

    def check(records, **keys):
        data = [{"path": write_lines(tmp_path / "a.jsonl", records), **keys}]
        return preflight(TrainConfig(**train_settings(tiny, data=data)), tmp_path / "run")

    with pytest.raises(InputError, match=r"(?s)such as <\|im_start\|>.*`special_tokens: true`"):
        check(rendered)
    assert check(stray) is check(rendered, special_tokens=False) is check(rendered, special_tokens=True) is None


def test_a_held_out_file_is_read_whole_before_the_run(tiny, tmp_path):
    valid = Path(shutil.copy(SAMPLE / "en.valid.jsonl", tmp_path))
    valid.write_bytes(valid.read_bytes() + b"{broken\n")
    with pytest.raises(InputError, match=r"en\.valid\.jsonl, line \d+ is not JSON"):
        preflight(TrainConfig(**train_settings(tiny, valid={"en": valid})), tmp_path / "run")
