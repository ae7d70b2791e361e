"""What goes with a job to its cluster: copies of its inputs, and the user's variables."""

import json
import os

import pytest
import xxhash
from pydantic import create_model
from typer.testing import CliRunner

from graft.cli import build_app
from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.output import Output
from graft.core.progress import filtered
from graft.core.storage import list_names, locate
from graft.launch import environment
from graft.launch.control import inputs
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.launch.control.job_state import JobRecord
from graft.models.lookup import open_model
from graft.pipeline.commands import TrainCommand
from tests.launch.adapters import write_adapter
from tests.support.outside import ROOT
from tests.support.tiny import SAMPLE, tiny_model, write_json

RAY = str(ROOT / "configs" / "clusters" / "ray.yaml")
TRAIN = {"model": "org/name", "data": "x.txt", "steps": 2}


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "home" / "c++ 모델").parent
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    return folder


def job_of(command, settings, out="out"):
    """Reads a job as its driver would. `settings` are a recipe's stages for `run`."""
    stages = settings if command == "run" else {command: {command: settings}}
    return Job.from_record(JobRecord(command=command, settings=stages, out=str(out), options={"name": "recipe"}))


def test_inputs_are_copied_once_and_again_only_when_they_change(home, place, monkeypatch):
    sent, send = [], inputs._send
    monkeypatch.setattr(inputs, "_send", lambda file, to: (sent.append(file.name), send(file, to)))
    for name in ("a.txt", "b.txt", "text"):
        (home / name).write_text(name, encoding="utf-8")
    settings = {"model": "~/c++ 모델", "data": [{"path": "*.txt", "text_field": "text"}, "gs://corpora/x.txt"]}
    job = job_of("train", settings | {"steps": 2}, place / "out [1]")

    def upload():
        sent.clear()
        (found := Inputs(job)).upload()
        assert not found.pending() and [str(path) for path in found.used_in_place] == ["gs://corpora/x.txt"]
        return found.uploaded_job.command.config

    uploaded = upload()
    source, remote = uploaded.data
    assert (source.text_field, remote.path) == ("text", "gs://corpora/x.txt")
    assert open_model(uploaded.model).config.values["hidden_size"] == 32 and uploaded.model.startswith(job.out)
    assert [file.read_bytes() for file in find_files(source.path)] == [b"a.txt", b"b.txt"]

    os.utime(home / "a.txt", (1, 1))
    assert upload() == uploaded and not sent
    (home / "a.txt").write_text("changed", encoding="utf-8")
    (home / "b.txt").unlink()
    assert upload() == uploaded and sent == ["a.txt"]
    assert [file.read_bytes() for file in find_files(source.path)] == [b"changed"]


def test_a_reference_keeps_its_shape_and_only_what_belongs_to_a_model_goes(home):
    (home / "c++ 모델" / "notes.pdf").touch()
    (home / "lora" / ".git").mkdir(parents=True)
    for name in ("adapter_config.json", ".git/objects"):
        (home / "lora" / name).touch()
    references = ["c++ 모델/model.safetensors+lora", "org/name@main+lora", "@trained+lora", "lora", "absent"]
    found = Inputs(
        job_of("run", {"trained": {"train": TRAIN}, "scores": {"eval": {"models": references, "text": "x"}}})
    )
    file, hub, stage, lora, absent = found.uploaded_job.command.configs[1].models
    assert (hub, stage, absent) == (f"org/name@main+{lora}", f"@trained+{lora}", "absent")
    found.upload()
    assert list_names(locate(lora)) == {"adapter_config.json"}
    assert list_names(locate(file.removesuffix(f"+{lora}")).parent) == set(os.listdir("c++ 모델")) - {"notes.pdf"}


def test_a_token_cache_is_checked_and_a_key_file_stays_behind(home, monkeypatch):
    assert Inputs(job_of("train", TRAIN | {"token_cache": "cache"})).used_in_place == [locate("cache")]
    (home / "key.json").touch()
    monkeypatch.setenv(name := "GOOGLE_APPLICATION_CREDENTIALS", "key.json")
    assert environment.path_variables()[name] == str(home / "key.json") and name not in environment.secrets()


def dry_run(*arguments, cluster=RAY):
    words = [*map(str, arguments), "--cluster", cluster, "--dry-run"]
    return CliRunner().invoke(build_app(), words, catch_exceptions=False).stdout


@pytest.mark.parametrize("command", ["run", "merge"])
def test_adapters_and_base_models_in_mergekits_long_forms_are_uploaded_or_checked_on_hosts(home, gcs, command):
    paths = [tiny_model(home / "base", seed=1), tiny_model(home / "tuned", seed=2), write_adapter(home / "lora")]
    model = {"model": {"model": {"path": "tuned"}, "lora": "./lora"}, "parameters": {"weight": 1}}
    merge = {"merge_method": "task_arithmetic", "base_model": {"path": "base"}, "models": [model]}
    write_json(home / "job.yaml", {"stages": {"merged": {"merge": merge}}} if command == "run" else merge)
    words = [command, "job.yaml", "--json", *(["-o"] if command == "run" else [])]

    uploaded = json.loads(dry_run(*words, gcs / "out"))["cluster"]
    assert set(uploaded["copies"]) == set(map(str, paths))
    assert all(copy in json.dumps(uploaded["job"]["settings"]) for copy in uploaded["copies"].values())
    assert set(json.loads(dry_run(*words, "out"))["cluster"]["job"]["local_inputs"]) == set(map(str, paths))


def test_a_manifest_in_format_1_spares_the_upload(home, monkeypatch):
    (home / "x.txt").write_bytes(b"text")
    job = job_of("train", TRAIN)
    [text] = Inputs(job).pending()
    entry = {"stamp": [4, (home / "x.txt").stat().st_mtime_ns], "checksum": xxhash.xxh3_128_hexdigest(b"text")}
    text.copy.mkdir(parents=True)
    write_json(manifest := text.copy.with_suffix(".json"), {"format": 1, "files": {"x.txt": entry}})
    assert not Inputs(job).pending()
    Inputs(job).upload()
    assert not list_names(text.copy) and json.loads(manifest.read_bytes())["format"] == 2
    (home / "x.txt").write_bytes(b"edit")
    assert Inputs(job).pending()


def test_a_job_that_has_begun_is_checked_before_its_changed_inputs_are_uploaded(home, gcs):
    (home / "x.txt").write_bytes(b"text")
    write_json(home / "train.yaml", settings := TRAIN | {"model": "c++ 모델", "sequence_length": 32})
    (found := Inputs(job_of("train", settings, gcs / "out"))).upload()
    with Output(gcs / "out", "train", found.uploaded_job.command.config).claim():
        (home / "x.txt").write_bytes(b"more text")
    plan = json.loads(dry_run("train", "train.yaml", gcs / "out", "--json"))
    assert plan["folder"] == str(gcs / "out") and list(plan["cluster"]["copies"]) == [str(home / "x.txt")]


def test_a_jobs_digest_depends_on_its_values_and_not_on_which_keys_exist():
    job, cluster = job_of("train", TRAIN), {"backend": "ray", "address": "http://127.0.0.1:8265"}
    config = job.command.config
    newer = create_model("Newer", __base__=type(config), added=(int, 7))(**TRAIN, added=7, seed=config.seed)
    assert Job(TrainCommand(newer), "out").digest(cluster | {"python": "python"}) == job.digest(cluster)
    others = job_of("train", TRAIN | {"steps": 3}).digest(cluster), job.digest(cluster | {"nodes": 2}), job.digest(None)
    assert job.digest(cluster) not in others


def test_a_dry_run_shows_all_but_the_secrets_and_writes_nothing(home, gcs, monkeypatch):
    for name, value in {"HF_TOKEN": "hf_secret", "XLA_FLAGS": "--a='b c'", "HF_HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    write_json(home / "train.yaml", {"model": "c++ 모델", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2})
    command = "train", "train.yaml", gcs / "out"
    text, cluster = dry_run(*command), json.loads(dry_run(*command, "--json"))["cluster"]
    assert all(request in text for request in cluster["requests"].values()) and "XLA_FLAGS" in text
    assert "HF_TOKEN" in cluster["secrets"] and "hf_secret" not in text and not list_names(gcs)
    assert str(home / "c++ 모델") in cluster["copies"]

    job = JobRecord.decode(json.loads(list(cluster["requests"].values())[-1])["entrypoint"].split()[-1])
    assert job.to_json() == cluster["job"] and "hf_secret" not in str(job)
    assert job.path_variables["HF_HOME"] == str(home) and "HF_HOME" not in environment.secrets()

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
