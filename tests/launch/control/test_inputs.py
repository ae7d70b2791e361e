"""What goes with a job to its cluster: copies of its inputs, and the user's variables."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import xxhash
from pydantic import create_model
from typer.testing import CliRunner

from graft.cli import build_app
from graft.core.corpus import find_files
from graft.core.errors import InputError
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import filtered
from graft.core.storage import list_names, locate
from graft.launch import environment
from graft.launch.clusters import ClusterFile
from graft.launch.control import dry_run as dry_runs
from graft.launch.control import inputs, submit
from graft.launch.control.host_inputs import check_local_inputs, record_local_inputs
from graft.launch.control.inputs import Inputs
from graft.launch.control.job import Job
from graft.launch.control.job_state import JobRecord
from graft.launch.control.storage_cost import check_storage_cost
from graft.launch.control.submit import run_here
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
    strays = {"notes.pdf", "secrets.env", "key.json", "corpus.jsonl"}
    for name in strays:
        (home / "c++ 모델" / name).touch()
    (home / "lora" / ".git").mkdir(parents=True)
    for name in ("adapter_config.json", ".git/objects"):
        (home / "lora" / name).touch()
    references = [
        "c++ 모델/model.safetensors+lora",
        "org/name@main+lora",
        "@trained+lora",
        "lora",
        "absent",
        "c++ 모델",
    ]
    found = Inputs(
        job_of("run", {"trained": {"train": TRAIN}, "scores": {"eval": {"models": references, "text": "x"}}})
    )
    file, hub, stage, lora, absent, folder = found.uploaded_job.command.configs[1].models
    assert (hub, stage, absent) == (f"org/name@main+{lora}", f"@trained+{lora}", "absent")
    found.upload()
    assert list_names(locate(lora)) == {"adapter_config.json"}
    for copy in (locate(file.removesuffix(f"+{lora}")).parent, locate(folder)):
        assert list_names(copy) == set(os.listdir("c++ 모델")) - strays


def test_a_dry_run_refuses_a_merge_config_whose_models_would_not_be_copied(home):
    write_json(home / "m.yaml", merge := {"merge_method": "passthrough", "models": ["c++ 모델"]})
    job = job_of("merge", merge | {"models": ["m.yaml"]})
    inputs.inputs_folder(job.path).mkdir(parents=True)  # as for a job that has begun with copies
    with pytest.raises(InputError, match="would not be copied"):
        dry_runs.dry_run(job, None)


def test_a_moved_or_deleted_source_keeps_its_copy_and_any_folder_name_works(tmp_path, monkeypatch):
    project = tiny_model(tmp_path / "it's [v1] 100% 한" / "base").parent
    (project / "a.txt").write_bytes(b"text")
    (project / "a.txt").chmod(0o600)
    monkeypatch.chdir(project)
    job = job_of("train", TRAIN | {"model": "base", "data": "*.txt"}, tmp_path / "out [1]")
    (first := Inputs(job)).upload()
    uploaded = first.uploaded_job
    [copy] = find_files(uploaded.command.config.data[0].path)
    assert copy.read_bytes() == b"text" and not copy.parent.stat().st_mode & 0o077

    monkeypatch.chdir(shutil.copytree(project, tmp_path / "moved"))
    assert not Inputs(job).pending() and Inputs(job).uploaded_job == uploaded
    monkeypatch.chdir(project)
    shutil.rmtree("base")
    os.remove("a.txt")
    assert Inputs(job).uploaded_job == uploaded


@pytest.mark.parametrize("changed", ["base/model.safetensors", "base/config.json", "lora/adapter_config.json", "x.txt"])
def test_a_machine_with_another_copy_of_an_input_is_refused_by_name(home, changed):
    tiny_model(home / "base"), write_adapter(home / "lora"), (home / "x.txt").write_bytes(b"text ")
    job, original = job_of("train", TRAIN | {"model": "base+lora"}), (home / changed).read_bytes()
    other = original[:-1] + b"\t" if changed.endswith((".safetensors", ".txt")) else original + b" "

    def spread(work, hosts):
        for host, content in enumerate([original, other]):
            (home / changed).write_bytes(content)
            yield host, work(host)

    name = changed.partition("/")[0]
    record_local_inputs(job)
    check_local_inputs(job, THIS_PROCESS, has_controller=True)
    with pytest.raises(InputError, match=rf"^Host 1 \(.+\) has another copy of {name} than the head"):
        check_local_inputs(job, SimpleNamespace(count=2, spread=spread), has_controller=True)
    record_local_inputs(job)
    (home / changed).write_bytes(original)
    with pytest.raises(InputError, match=f"has another copy of {name} than the launching machine"):
        check_local_inputs(job, THIS_PROCESS, has_controller=True)


def test_a_token_cache_is_checked_and_a_key_file_stays_behind(home, monkeypatch):
    assert Inputs(job_of("train", TRAIN | {"token_cache": "cache"})).used_in_place == [locate("cache")]
    (home / "key.json").touch()
    monkeypatch.setenv(name := "GOOGLE_APPLICATION_CREDENTIALS", "key.json")
    assert environment.path_variables(["gs"])[name] == str(home / "key.json") and name not in environment.secrets(
        ["gs"]
    )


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


def test_a_changed_source_is_refused_before_it_replaces_its_copy(home, gcs):
    models = [{"model": name, "parameters": {"weight": 1}} for name in ("c++ 모델", "other")]
    write_json(home / "merge.yaml", merge := {"merge_method": "linear", "models": models})
    tiny_model(home / "other", seed=1)
    Inputs(job := job_of("merge", merge, gcs / "out")).upload()
    run_here(job)
    [copy] = [
        each.copy / "other" / "model.safetensors" for each in Inputs(job).local.values() if each.source.name == "other"
    ]
    before = copy.read_bytes()

    (home / "other" / "README.md").write_bytes(b"A card changes no result.")
    assert list(json.loads(dry_run("merge", "merge.yaml", gcs / "out", "--json"))["cluster"]["copies"]) == [
        str(home / "other")
    ]
    shutil.rmtree("other")
    tiny_model(home / "other", seed=2)
    for attempt in (lambda: run_here(job), lambda: dry_run("merge", "merge.yaml", gcs / "out")):
        with pytest.raises(InputError, match="other"):
            attempt()
    assert copy.read_bytes() == before


def test_a_jobs_digest_depends_on_its_values_and_not_on_which_keys_exist():
    job, cluster = job_of("train", TRAIN), {"backend": "ray", "address": "http://127.0.0.1:8265"}
    config = job.command.config
    newer = create_model("Newer", __base__=type(config), added=(int, 7))(**TRAIN, added=7, seed=config.seed)
    assert Job(TrainCommand(newer), "out").digest(cluster | {"python": "python"}) == job.digest(cluster)
    others = job_of("train", TRAIN | {"steps": 3}).digest(cluster), job.digest(cluster | {"nodes": 2}), job.digest(None)
    assert job.digest(cluster) not in others


def test_a_dry_run_shows_all_but_the_secrets_and_writes_nothing(home, gcs, monkeypatch):
    for name, value in {"GOOGLE_CLOUD_PROJECT": "my_secret", "XLA_FLAGS": "--a='b c'", "HF_TOKEN": "hf_secret"}.items():
        monkeypatch.setenv(name, value)
    write_json(home / "train.yaml", {"model": "c++ 모델", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2})
    command = "train", "train.yaml", gcs / "out"
    text, cluster = dry_run(*command), json.loads(dry_run(*command, "--json"))["cluster"]
    assert all(request in text for request in cluster["requests"].values()) and "XLA_FLAGS" in text
    assert "GOOGLE_CLOUD_PROJECT" in cluster["secrets"] and not list_names(gcs)
    assert not any(word in text for word in ("_secret", "HF_TOKEN", "JAX_PLATFORMS"))
    assert str(home / "c++ 모델") in cluster["copies"]

    job = JobRecord.decode(json.loads(list(cluster["requests"].values())[-1])["entrypoint"].split()[-1])
    assert job.to_json() == cluster["job"] and "_secret" not in str(job)

    (gcs / "out" / "mine.txt").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)2 problems.*did not write.*absent.txt does not exist"):
        dry_run(*command, "--set", "data=absent.txt")


@pytest.mark.parametrize("backend", ["tpu", "kubernetes-tpu"])
def test_a_dry_run_refuses_an_output_that_a_launch_would_refuse(home, gcs, gcs_server, backend):
    gcs_server.layouts[gcs.drive] = {"location": "EUROPE-NORTH1", "locationType": "region"}
    write_json(home / "merge.yaml", {"merge_method": "karcher", "models": ["c++ 모델"] * 2})
    out, cause = (gcs / "out", "is in europe-north1") if backend == "tpu" else ("out", "The pods cannot write")
    with pytest.raises(InputError, match=cause):
        dry_run("merge", "merge.yaml", out, cluster=RAY.replace("ray.yaml", f"{backend}.yaml"))


def test_more_hosts_than_a_machine_can_run_are_refused(home):
    job = Job(job_of("train", TRAIN).command, "out", hosts=100_000)
    for start in (run_here, lambda job: dry_runs.dry_run(job, None)):
        with pytest.raises(InputError, match="--hosts is 100000, and this machine can run at most"):
            start(job)


def test_a_new_tpu_job_must_say_whether_it_is_spot_and_a_stored_one_need_not(home, gcs):
    write_json(home / "merge.yaml", merge := {"merge_method": "karcher", "models": ["c++ 모델"] * 2})
    write_json(
        home / "tpu.yaml", tpu := {"backend": "tpu", "project": "a", "zones": "us-central2-b", "accelerator": "v4-8"}
    )
    with pytest.raises(InputError, match="Add `spot: true` or `spot: false`"):
        dry_run("merge", "merge.yaml", gcs / "out", cluster="tpu.yaml")
    job = job_of("merge", merge)
    assert job.digest(tpu) == job.digest(tpu | {"spot": False})


@pytest.mark.parametrize("command", ["train", "run"])
def test_a_large_bill_for_pruned_checkpoints_is_refused_and_a_small_one_warned_of(home, gcs, gcs_server, command):
    gcs_server.settings[gcs.drive] = {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    settings = {"model": "c++ 모델", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2}

    def job(**changes):
        stages = {"first": {"train": settings}, "second": {"train": settings | changes | {"model": "@first"}}}
        return job_of(command, stages if command == "run" else settings | changes, gcs / "out")

    with filtered((events := []).append):
        dry_runs.dry_run(job(), ClusterFile.read(RAY))
    assert "--clear-soft-delete" in str(events)
    for start in (run_here, lambda job: dry_runs.dry_run(job, None), lambda job: submit.launch(job, None, wait=False)):
        with pytest.raises(InputError, match=rf"(?s)may prune .*TB.*update gs://{gcs.drive} --clear-soft-delete"):
            start(job(steps=10**7, checkpoint={"every_steps": 1}))
    assert not list_names(gcs)
    check_storage_cost(job(steps=10**8))  # a small model's steps are quick, so the clock saves few of them


@pytest.mark.parametrize("backend", ["tpu", "kubernetes-tpu"])
def test_a_run_that_does_not_fit_the_slice_is_refused_before_it_is_queued(home, gcs, backend):
    model = str(tiny_model(home / "deep", num_hidden_layers=16))
    settings = {"model": model, "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2, "batch_size": 16}
    cluster = ClusterFile.read(RAY.replace("ray.yaml", f"{backend}.yaml"))
    dry_runs.dry_run(job_of("train", settings, gcs / "out"), cluster)
    too_large = {"batch_size": 2**17, "gradient_accumulation": 1, "remat": "none"}
    for changes, cause in (({"mesh": {"tensor": 7}}, "tensor|mesh"), (too_large, "on each chip")):
        with pytest.raises(InputError, match=cause):
            dry_runs.dry_run(job_of("run", {"a": {"train": settings | changes}}, gcs / "out"), cluster)


def test_a_recipes_dry_run_checks_this_machines_devices(home, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    first = {"model": "c++ 모델", "special": ["<|x|>"]}
    second = {"model": "@a", "data": str(SAMPLE / "ko.train.jsonl"), "steps": 2}
    with pytest.raises(InputError, match="holds 2 GPUs"):
        dry_runs.dry_run(job_of("run", {"a": {"expand": first}, "b": {"train": second}}), None)
