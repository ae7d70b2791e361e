"""What goes with a job to its cluster: copies of its inputs, and the user's variables."""

import json
import os

import pytest
from typer.testing import CliRunner

from graft.cli import build_app
from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.progress import filtered
from graft.core.storage import list_names, locate
from graft.launch.control import inputs, variables
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.models.lookup import open_model
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model, write_json

RAY = str(ROOT / "configs" / "clusters" / "ray.yaml")


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "home" / "c++ 모델").parent
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    return folder


def test_inputs_are_copied_once_and_again_only_when_they_change(home, place, monkeypatch):
    sent, send = [], inputs._send
    monkeypatch.setattr(inputs, "_send", lambda file, to: (sent.append(file.name), send(file, to)))
    for name in ("a.txt", "b.txt", "text"):
        (home / name).write_text(name, encoding="utf-8")
    settings = {"model": "~/c++ 모델", "data": [{"path": "*.txt", "text_field": "text"}, "gs://corpora/x.txt"]}
    job = Job("train", {"train": {"train": settings}}, str(place / "out [1]"))

    def carry():
        sent.clear()
        (found := Inputs(job)).carry()
        assert not found.to_carry() and [str(path) for path in found.remote] == ["gs://corpora/x.txt"]
        return found.carried_job.settings["train"]["train"]

    carried = carry()
    source, remote = carried["data"]
    assert (source["text_field"], remote) == ("text", "gs://corpora/x.txt")
    assert open_model(carried["model"]).raw_config["hidden_size"] == 32 and carried["model"].startswith(job.out)
    assert [file.read_bytes() for file in find_files(source["path"])] == [b"a.txt", b"b.txt"]

    os.utime(home / "a.txt", (1, 1))
    assert carry() == carried and not sent
    (home / "a.txt").write_text("changed", encoding="utf-8")
    (home / "b.txt").unlink()
    assert carry() == carried and sent == ["a.txt"]
    assert [file.read_bytes() for file in find_files(source["path"])] == [b"changed"]


def test_a_reference_keeps_its_shape_and_only_what_belongs_to_a_model_goes(home):
    (home / "c++ 모델" / "notes.pdf").touch()
    (home / "lora" / ".git").mkdir(parents=True)
    for name in ("adapter_config.json", ".git/objects"):
        (home / "lora" / name).touch()
    references = ["c++ 모델/model.safetensors+lora", "org/name@main+lora", "@trained+lora", "lora", "absent"]
    merges = {"0": {"merge": {"name": "absent", "models": references}}}
    found = Inputs(Job("merge", merges, "out"))
    file, hub, stage, lora, absent = found.carried_job.settings["0"]["merge"]["models"]
    assert (hub, stage, absent) == (f"org/name@main+{lora}", f"@trained+{lora}", "absent")
    found.carry()
    assert list_names(locate(lora)) == {"adapter_config.json"}
    assert list_names(locate(file.removesuffix(f"+{lora}")).parent) == set(os.listdir("c++ 모델")) - {"notes.pdf"}


def test_a_token_cache_is_checked_and_a_key_file_stays_behind(home, monkeypatch):
    assert Inputs(Job("train", {"train": {"train": {"token_cache": "cache"}}}, "out")).remote == [locate("cache")]
    (home / "key.json").touch()
    monkeypatch.setenv(name := "GOOGLE_APPLICATION_CREDENTIALS", "key.json")
    assert variables.path_variables()[name] == str(home / "key.json") and name not in variables.secrets()


def dry_run(*arguments, cluster=RAY):
    words = [*map(str, arguments), "--cluster", cluster, "--dry-run"]
    return CliRunner().invoke(build_app(), words, catch_exceptions=False).stdout


def test_a_dry_run_shows_all_but_the_secrets_and_writes_nothing(home, gcs, monkeypatch):
    for name, value in {"HF_TOKEN": "hf_secret", "XLA_FLAGS": "--a='b c'", "HF_HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    write_json(home / "train.yaml", {"model": "c++ 모델", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2})
    command = "train", "train.yaml", gcs / "out"
    text, cluster = dry_run(*command), json.loads(dry_run(*command, "--json"))["cluster"]
    assert all(request in text for request in cluster["requests"].values()) and "XLA_FLAGS" in text
    assert "HF_TOKEN" in cluster["secrets"] and "hf_secret" not in text and not list_names(gcs)
    assert str(home / "c++ 모델") in cluster["copies"]

    job = Job.from_word(json.loads(list(cluster["requests"].values())[-1])["entrypoint"].split()[-1])
    assert job.as_json() == cluster["job"] and "hf_secret" not in str(job)
    assert job.path_variables["HF_HOME"] == str(home) and "HF_HOME" not in variables.secrets()

    (gcs / "out" / "mine.txt").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)2 problems.*did not write.*absent.txt does not exist"):
        dry_run(*command, "--set", "data=absent.txt")


@pytest.mark.parametrize("backend", ["tpu", "kubernetes-tpu"])
def test_a_dry_run_warns_of_an_output_that_a_launch_would_refuse(home, gcs, gcs_server, backend):
    gcs_server.layouts[gcs.drive] = {"location": "EUROPE-NORTH1", "locationType": "region"}
    write_json(home / "merge.yaml", {"merge_method": "karcher", "models": ["c++ 모델"] * 2})
    out, cause = (gcs / "out", "is in europe-north1") if backend == "tpu" else ("out", "The pods cannot write")
    with filtered((events := []).append):
        said = dry_run("merge", "merge.yaml", out, cluster=RAY.replace("ray.yaml", f"{backend}.yaml"))
    assert "The checks passed" in said
    assert [event for event in events if "A launch would be refused" in str(event) and cause in str(event)]


def test_a_dry_run_warns_of_a_bucket_that_keeps_deleted_checkpoints(home, gcs, gcs_server):
    gcs_server.settings[gcs.drive] = {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    write_json(home / "train.yaml", {"model": "c++ 모델", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2})
    with filtered((events := []).append):
        dry_run("train", "train.yaml", gcs / "out")
    assert "--clear-soft-delete" in str(events)
